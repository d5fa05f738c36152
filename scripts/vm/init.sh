#!/busybox sh
# shellcheck shell=sh
# Process 1 of the guest. It makes a root of the host's files, with every write
# kept in RAM, and runs /job there. If it fails the kernel panics, QEMU ends, and
# boot.sh finds no status.
set -e
/busybox mkdir -p /bin /host /ram /guest
/busybox --install -s /bin

for module in /modules/*.ko; do
	insmod "$module"
done
# With cache=loose, a file is read from the host once and then lives in guest RAM.
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /ram
mkdir /ram/upper /ram/work
mount -t overlay -o lowerdir=/host,upperdir=/ram/upper,workdir=/ram/work overlay /guest

mount -t devtmpfs devtmpfs /guest/dev
mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t tmpfs tmpfs /guest/run
ln -s /proc/self/fd /guest/dev/fd
number=0
for stream in stdin stdout stderr; do
	ln -s "fd/$number" "/guest/dev/$stream"
	number=$((number + 1))
done
cp /busybox /job /guest/run/

# The host's module settings are for its own kernel.
# shellcheck disable=SC2016 # the inner shell expands it
chroot /guest /run/busybox sh -ec '
	rm -rf /etc/modprobe.d
	mkdir -p /lib/modules
	mount -o bind "$0/lib/modules" /lib/modules' "$(cat /kernel)"

# The kernel looks for modprobe in the root of process 1, so that root must move.
# The second serial port carries the job's output, and the third its status.
exec switch_root /guest /run/busybox sh -c '
	stty -F /dev/ttyS1 -opost
	/bin/bash /run/job </dev/null >/dev/ttyS1 2>&1
	echo $? >/dev/ttyS2
	# Setting a mode waits until the port has sent everything.
	stty -F /dev/ttyS1 -opost
	stty -F /dev/ttyS2 -opost
	reboot -f'
