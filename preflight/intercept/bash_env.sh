# Each bash under `preflight run --intercept` reads this as it starts. It keeps the hook on PYTHONPATH.
#
# A script may overwrite that variable, so a trap puts the hook back before the next command. Where the variable
# is set for one command alone, the shims lead PATH during that command, and they put it back.

__preflight_trap='{
    case ${PATH-} in *"$__preflight_shims":*) export PATH="${PATH//"$__preflight_shims":/}" || : ;; esac
    case :${PYTHONPATH-} in
        :) export PYTHONPATH=$__preflight_hook/. || : ;;
        *:"$__preflight_hook"*) ;;
        *) export PYTHONPATH=$__preflight_hook:$PYTHONPATH || : ;;
    esac
    case $BASH_COMMAND in
        trap\ *RETURN*) set +T ;;
        *PYTHONPATH=*) export PATH=$__preflight_shims:${PATH-} || : ;;
    esac
} 2>/dev/null'
__preflight_hook=${BASH_SOURCE%/*}/hook
__preflight_shims=${_PREFLIGHT_FOLDER-/nonexistent}/bin

if [[ -n ${_PREFLIGHT_BASH_ENV-} ]]; then
    eval "__preflight_own=\"${_PREFLIGHT_BASH_ENV//\"/\\\"}\""  # bash expands BASH_ENV in this way
    [[ ! -e $__preflight_own ]] || . "$__preflight_own"
fi
set -T  # so the trap runs in functions and subshells too; undone for a RETURN trap, which would also be inherited
trap "$__preflight_trap" DEBUG
