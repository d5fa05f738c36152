package agent

import (
	"errors"
	"os"
	"sync"
	"syscall"
)

// hideCgroups replaces the sandbox's /sys with one that has nothing beneath it.
// The machine's cgroup mounts are covered but still listed, and Nomad would try to
// use them. With none listed it makes no cgroups, which would outlive the test.
var hideCgroups = sync.OnceValue(func() error {
	if os.Getpid() != 1 {
		return errors.New("agents run only inside a sandbox; call Isolate first")
	}
	// The first is the sandbox's, the second the machine's, which a user namespace keeps locked.
	for range 2 {
		_ = syscall.Unmount("/sys", syscall.MNT_DETACH)
	}
	return syscall.Mount("sysfs", "/sys", "sysfs", 0, "")
})
