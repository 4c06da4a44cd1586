#!/usr/bin/env bash
# work.sh ROUNDS : keeps bash itself busy, with functions, arrays, arithmetic and patterns.

words=(alpha beta gamma delta epsilon zeta eta theta)
declare -A seen

note() {
  local word=${1^^}
  case $word in
    *ETA*) word=${word//A/4} ;;
    *) word=${word:1:4} ;;
  esac
  seen[$word]=$((${seen[$word]:-0} + $2 % 7))
}

for ((round = 0; round < $1; round++)); do
  printf -v line '%s-%d' "${words[round % ${#words[@]}]}" $((round % 50))
  if [[ $line == *-[0-9]* ]]; then note "${line%-*}" $round; fi
done
echo "${seen[ELTA]}"
