package lab

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// IsolateWithCgroups is Isolate for a test that runs a container runtime, and so needs
// the real root. The sandbox's /sys/fs/cgroup is a new subtree of the machine's.
func IsolateWithCgroups(t *testing.T) (inside bool) {
	t.Helper()
	inside = isolate(t, func(attr *syscall.SysProcAttr) {
		attr.UseCgroupFD, attr.CgroupFD = true, int(newCgroup(t).Fd())
		attr.Cloneflags |= syscall.CLONE_NEWIPC
		attr.Unshareflags |= syscall.CLONE_NEWCGROUP
	})
	if inside {
		if err := errors.Join(HideMachineCgroups(), syscall.Mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, "")); err != nil {
			t.Fatalf("mount the sandbox's cgroups: %v", err)
		}
	}
	return inside
}

// newCgroup makes a cgroup below that of this process, for as long as the test runs.
func newCgroup(t *testing.T) *os.File {
	t.Helper()
	mounts, _ := exec.CommandContext(t.Context(), "findmnt", "--noheadings", "--types", "cgroup2", "--output", "TARGET").Output()
	memberships, _ := os.ReadFile("/proc/self/cgroup")
	mount, _, _ := strings.Cut(string(mounts), "\n")
	own := regexp.MustCompile(`(?m)^0::(.*)$`).FindSubmatch(memberships)
	if mount == "" || own == nil || os.Geteuid() != 0 {
		t.Fatal("this test needs root and a mounted cgroup2 hierarchy")
	}
	dir, err := os.MkdirTemp(filepath.Join(mount, string(own[1])), "lab.")
	if err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(dir)
	t.Cleanup(func() {
		if err := errors.Join(file.Close(), removeCgroup(dir)); err != nil {
			t.Error(err)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	return file
}

// removeCgroup removes a subtree, which is busy until its last process has been torn down.
func removeCgroup(root string) (err error) {
	for range 100 {
		var dirs []string
		err = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return err
		})
		for _, dir := range slices.Backward(dirs) {
			err = errors.Join(err, os.Remove(dir))
		}
		if !errors.Is(err, syscall.EBUSY) {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	return err
}

// HideMachineCgroups replaces the sandbox's /sys, once, with one that has nothing
// beneath it. The machine's cgroup mounts are covered but still listed, and Nomad would
// try to use them. With none listed it makes no cgroups, which would outlive the test.
var HideMachineCgroups = sync.OnceValue(func() error {
	if os.Getpid() != 1 && !isUnderInit() {
		return errors.New("this runs only inside a sandbox; call Isolate first")
	}
	// The first is the sandbox's, the second the machine's, which a user namespace keeps locked.
	for range 2 {
		_ = syscall.Unmount("/sys", syscall.MNT_DETACH)
	}
	return syscall.Mount("sysfs", "/sys", "sysfs", 0, "")
})
