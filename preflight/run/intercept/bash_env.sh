# Each bash under `preflight run --intercept` reads this as it starts.
#
# A launcher must find the hook on PYTHONPATH, but the script must not. So before each command a DEBUG trap gives the
# script its own variables back, and then lends the command only what its text shows that it won't read.
# The steps are text, not functions: in a function, `unset` and `$@` would mean something else.

__preflight_self=${BASH_SOURCE[0]}
__preflight_hook=${BASH_SOURCE%/*}/hook
__preflight_shims=${_PREFLIGHT_FOLDER-/nonexistent}/bin
# While the hook stands alone in PYTHONPATH: "=VALUE" if the script had set it, and its attributes, such as x.
__preflight_hidden= __preflight_attributes=

__preflight_give_back='
    case ${PATH-} in *"$__preflight_shims":*) export PATH="${PATH//"$__preflight_shims":/}" || : ;; esac
    case ${PYTHONPATH-} in
        "$__preflight_hook/.")
            unset PYTHONPATH || :
            case $__preflight_hidden in =*) export -n PYTHONPATH="${__preflight_hidden#=}" || : ;; esac
            case $__preflight_attributes in *x*) export PYTHONPATH ;; esac ;;
        *"$__preflight_hook"*)
            __preflight_own=${PYTHONPATH//"$__preflight_hook/."/}
            export PYTHONPATH="${__preflight_own//"$__preflight_hook":/}" || : ;;
    esac
    if [[ ${BASH_ENV-} == "$__preflight_self" ]]; then
        if [[ -n ${_PREFLIGHT_BASH_ENV-} ]]; then BASH_ENV=$_PREFLIGHT_BASH_ENV; else unset BASH_ENV; fi
    fi
'

# The command, followed by the value of each variable in it, since `$LAUNCHER` may hold the launcher. Nothing is run.
__preflight_read_command='
    __preflight_text=$BASH_COMMAND
    __preflight_rest=${BASH_COMMAND:0:2000}
    while [[ $__preflight_rest == *\$* ]]; do
        __preflight_rest=${__preflight_rest#*\$}
        __preflight_name=${__preflight_rest#"{"}
        __preflight_name=${__preflight_name#!}
        __preflight_name=${__preflight_name%%[!A-Za-z0-9_]*}
        case $__preflight_rest in "{$__preflight_name["[@*]*) __preflight_name+="[*]" ;; esac
        case $__preflight_name in
            RANDOM | PATH | PWD) ;;
            [A-Za-z_]*) __preflight_text+=" ${!__preflight_name:0:500}" ;;
            *) case $__preflight_rest in [0-9@*]* | "{"[0-9@*]*) __preflight_text+=" ${*:1:500}" ;; esac ;;
        esac
    done
    __preflight_launches=
    for __preflight_name in "${__preflight_names[@]}"; do
        case $__preflight_text in *"$__preflight_name"*) __preflight_launches=1; break ;; esac
    done
'
IFS=' ' read -ra __preflight_names <<<"${_PREFLIGHT_NAMES:-python}"

# Before 4.4, bash can't say without a fork whether a variable is exported.
__preflight_read_attributes='__preflight_attributes=${PYTHONPATH+x}'
if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)); then
    __preflight_read_attributes='__preflight_attributes=${PYTHONPATH@a}'
fi

# A command that names PYTHONPATH keeps it. There the shims lead PATH, and add the hook once the words are expanded.
# One that names no launcher gets the hook only if the script has no PYTHONPATH that another program could want.
__preflight_lend=$__preflight_read_attributes'
    case $BASH_COMMAND in trap\ *RETURN*) set +T ;; esac
    case $BASH_COMMAND in
        env | printenv | set | export | "export -p" | "declare -"[px] | "declare -px") ;;
        *)
            if [[ $BASH_COMMAND != *BASH_ENV* ]]; then
                export _PREFLIGHT_BASH_ENV="${BASH_ENV-}" BASH_ENV="$__preflight_self" || :
            fi
            if [[ $__preflight_text == *PYTHONPATH* ]]; then
                if [[ -n $__preflight_launches && $BASH_COMMAND != *[\$\{]PATH* ]]; then
                    export PATH="$__preflight_shims:${PATH-}" || :
                fi
            elif [[ -n $PYTHONPATH && $__preflight_attributes == *x* ]]; then
                if [[ -n $__preflight_launches ]]; then export PYTHONPATH="$__preflight_hook:$PYTHONPATH" || :; fi
            elif [[ -n $__preflight_launches || -z $PYTHONPATH ]]; then
                __preflight_hidden=${PYTHONPATH+=$PYTHONPATH}
                export PYTHONPATH="$__preflight_hook/." || :
            fi ;;
    esac
'

eval "$__preflight_give_back"
if [[ -n ${BASH_ENV-} ]]; then
    eval "__preflight_own=\"${BASH_ENV//\"/\\\"}\""  # bash expands BASH_ENV in this way
    [[ ! -e $__preflight_own ]] || . "$__preflight_own"
fi
set -T  # so the trap runs in functions and subshells too; undone for a RETURN trap, which would also be inherited
trap '{
    __preflight_last=${_-} __preflight_options=$-
    set +u
    '"$__preflight_give_back $__preflight_read_command $__preflight_lend"'
    case $__preflight_options in *u*) set -u ;; esac
    : "$__preflight_last"
} 2>/dev/null' DEBUG
