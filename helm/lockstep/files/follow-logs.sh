# Ray writes each actor's output to a file. This copies it to the container's, for `kubectl logs`.
shopt -s nullglob
declare -A followed
while :; do
  for file in "${RAY_TMPDIR:-/tmp}"/ray/session_latest/logs/worker-*.{out,err}; do
    [[ ${followed[$file]} ]] && continue
    followed[$file]=1
    pid=${file##*-}
    tail --lines=+1 --follow=name --retry --pid="${pid%.*}" "$file" 2>/dev/null &
  done
  sleep 1
done | grep --text --line-buffered --invert-match --extended-regexp '^:(job_id|task_name|actor_name|task_attempt_[a-z]+):'
