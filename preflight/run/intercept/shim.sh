# The interpreter of each shim, whose path is $1. It puts the hook back on PYTHONPATH and becomes the real command.
# The shim itself is never opened, so a call in the background may outlive it.

case $PATH in *"${1%/*}":*) PATH=${PATH%%"${1%/*}":*}${PATH#*"${1%/*}":} ;; esac
case :${PYTHONPATH-} in
    :) export PYTHONPATH="${0%/*}/hook/." ;;
    *:"${0%/*}"/hook*) ;;
    *) export PYTHONPATH="${0%/*}/hook:$PYTHONPATH" ;;
esac
__preflight_name=${1##*/}
shift
exec "$__preflight_name" "$@"
