#!/usr/bin/env bash
# torchrun, with the same arguments, except that after a signal the workers get all the time that their save needs.
# torchrun itself would kill them after 30 s, and in torch 2.11 no setting changes that. Needs ps and pgrep.
set -u

stop() {
    trap '' TERM INT USR1
    workers=$(pgrep -d , -P "$launcher")
    kill -KILL "$launcher"  # Now it can neither kill the workers nor restart them, even if it got the signal too.
    if [[ $workers ]]; then
        kill -TERM ${workers//,/ } 2>/dev/null
        while ps -o stat= -p "$workers" | grep -qv Z; do sleep 0.2; done
    fi
    exit "$1"
}

(trap '' USR1; exec torchrun "$@") &
launcher=$!
trap 'stop 143' TERM
trap 'stop 130' INT
trap 'stop 138' USR1
wait "$launcher"
