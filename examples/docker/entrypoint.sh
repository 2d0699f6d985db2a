#!/bin/sh
# Checks a launcher's command, then becomes it, so that the job gets `docker stop`'s signal. Anything else, such as a
# shell to look around in, starts unchecked.
case "${1##*/}" in
torchrun | deepspeed | accelerate) exec preflight run -- "$@" ;;
*) exec "$@" ;;
esac
