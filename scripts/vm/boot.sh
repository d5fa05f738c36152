#!/bin/bash
# boot.sh COMMAND...: run a command as root, in this directory, under the kernel
# in build/vm, and exit with its status. The guest has no network card and cannot
# write to the host's files.
#
#   VM_ACCEL    kvm or tcg; by default kvm, if a guest really boots with it
#   VM_TIMEOUT  seconds until the guest is ended (1500)
set -euo pipefail
here=$(dirname "$(realpath "$0")")
kernel=$(realpath "$here/../../build/vm")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# boot ACCELERATOR SECONDS COMMAND... leaves $work/status empty unless the
# command ran to its end.
boot() {
	local accel=$1 seconds=$2 cpu=host
	shift 2
	# Programs avoid the vector instructions that this model lacks and that are slow to emulate.
	[[ $accel == kvm ]] || cpu=qemu64

	cp -rT "$kernel/initramfs" "$work/initramfs"
	install -m 755 "$here/init.sh" "$work/initramfs/init"
	echo "$kernel" >"$work/initramfs/kernel"
	echo "export HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin; cd ${PWD@Q} && exec ${*@Q}" >"$work/initramfs/job"
	(cd "$work/initramfs" && find . | ./busybox cpio -o -H newc -R 0:0 2>/dev/null) >"$work/initrd"

	: >"$work/status"
	timeout --foreground --kill-after 5 "$seconds" qemu-system-x86_64 \
		-accel "$accel" -cpu "$cpu" -smp 2 -m 2048 \
		-nodefaults -no-user-config -nic none -display none -no-reboot \
		-kernel "$kernel/vmlinuz" -initrd "$work/initrd" \
		-append 'console=ttyS0 quiet panic=-1 no_timer_check tsc=reliable mitigations=off nokaslr norandmaps init_on_alloc=0 audit=0 cryptomgr.notests' \
		-virtfs local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap \
		-serial "file:$work/console" -serial stdio -serial "file:$work/status" </dev/null | cat || true
}

# Under some hypervisors /dev/kvm opens and the guest then hangs or crawls, so
# only a finished boot counts. The answer is kept until the next `make clean`.
accelerator() {
	if [[ ! -w /dev/kvm ]]; then
		echo tcg
		return
	fi
	if [[ ! -s $kernel/accelerator ]]; then
		boot kvm 10 true >/dev/null 2>&1
		if [[ -s $work/status ]]; then echo kvm; else echo tcg; fi >"$kernel/accelerator"
	fi
	cat "$kernel/accelerator"
}

accel=${VM_ACCEL:-$(accelerator)}
limit=${VM_TIMEOUT:-1500}
echo "Booting Linux $(basename "$kernel"/lib/modules/*) in QEMU ($accel)"
boot "$accel" "$limit" "$@"
if [[ ! -s $work/status ]]; then
	echo "The guest crashed, or did not finish in $limit s (VM_TIMEOUT). The end of its console:" >&2
	tail -n 40 "$work/console" >&2
	exit 1
fi
exit "$(tr -dc 0-9 <"$work/status")"
