# shellcheck shell=bash
# Sourced by scripts that run under unshare. It makes a second network namespace, joins the two by a
# veth pair, and enters a temporary folder. `mpirun` is then a command that starts two ranks in each,
# with TCP as MPI's only transport. `second_host` is one that enters the other.

[[ $$ == 1 && -z $(ip -o addr) ]] || { echo "run this under unshare, as its CI step does" >&2 && exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work" || exit
export TMPDIR=$work

unshare --net --uts --mount sleep infinity &
other=$!
while [[ $(</proc/$other/comm) != sleep ]]; do sleep 0.05; done
ip link add wire type veth peer name wire netns $other
set_up() { echo "hostname node$1; ip link set lo up; ip addr add 10.77.0.$1/24 dev wire; ip link set wire up"; }
sh -ec "$(set_up 1)"
second_host=(nsenter -t "$other" --net --uts --mount)
"${second_host[@]}" sh -ec "$(set_up 2)"

# Stands in for ssh, which passes no variables on.
cat >enter <<END
#!/bin/sh
shift
exec ${second_host[*]} env -i PATH="$PATH" HOME="$HOME" TMPDIR="$work" sh -c "\$*"
END
chmod +x enter

# shellcheck disable=SC2034,SC2054
mpirun=(mpirun.openmpi --allow-run-as-root -np 4 -H 10.77.0.1:2,10.77.0.2:2 --bind-to none
    --mca plm_rsh_agent "$work/enter" --mca pml ob1 --mca btl self,tcp --mca mpi_yield_when_idle 1
    --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire)

# Usage: expect JQ_CONDITION, about the file `out`.
expect() {
    jq -e "$1" out >/dev/null || { cat out && echo "not true: $1" && exit 1; }
}
