#!/bin/sh
# Prints running, success or failed for the PBS job whose id is the argument.
# Without this, Snakemake would wait for ever for a job that the scheduler has killed.

answer=$(qstat -f "$1" 2>&1)
case $answer in *"Job has finished"*) answer=$(qstat -x -f "$1" 2>&1) ;; esac

state=$(printf '%s\n' "$answer" | sed -n 's/^ *job_state = //p')
status=$(printf '%s\n' "$answer" | sed -n 's/^ *[Ee]xit_status = //p')

case $state in
    F | C) if [ "$status" = 0 ]; then echo success; else echo failed; fi ;;
    *)
        case $answer in
            # It has ended and left no record. Snakemake fails it if its outputs are missing.
            *"Unknown Job Id"*) echo success ;;
            # It is queued or running, or the server did not answer and is asked again later.
            *) echo running ;;
        esac
        ;;
esac
