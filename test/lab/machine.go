package lab

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/tc"
)

// IsolateUnprivileged is Isolate in a user namespace even for root, so that the sandbox
// has no more rights over the machine than an unprivileged container.
func IsolateUnprivileged(t *testing.T) (inside bool) {
	t.Helper()
	return isolate(t, func(attr *syscall.SysProcAttr) {
		attr.Cloneflags |= syscall.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	})
}

// NeedVM skips a test that changes what belongs to the whole machine, unless that machine
// is the VM lane's guest. Such a test must be named TestVMAlone...
func NeedVM(t *testing.T) {
	t.Helper()
	if os.Getenv("LAB_VM") == "" {
		t.Skip("this changes the whole machine; `make test-vm` runs the test")
	}
}

// OnVM runs a shell script in the guest's first namespaces, and returns its output. It does
// nothing in a sandbox, whose copy of the test passes the same lines on its way to a subtest.
func OnVM(t *testing.T, script string) string {
	t.Helper()
	NeedVM(t)
	if os.Getenv(insideVariable) != "" {
		return ""
	}
	out, err := exec.Command("sh", "-ec", script).CombinedOutput() //nolint:noctx // a cleanup runs after the test's context has ended
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return string(out)
}

// HasTCX reports whether a filter can be put on a link without a qdisc. That takes Linux 6.6 and the real root.
func HasTCX() bool {
	filters, err := tc.Read(rtnl.LoopbackIndex)
	return err == nil && filters.CanUseTCX()
}
