package liveness

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

const ownThread = "/proc/thread-self"

// The namespaces that the kernel boots with have fixed inodes.
const (
	initialPIDNamespace  = "pid:[4026531836]"
	initialUserNamespace = "user:[4026531837]"
)

// listProcesses returns the directories in /proc, and an error if they may not be
// all of the host's processes.
func listProcesses() ([]string, error) {
	paths, err := listDir("/proc")
	paths = slices.DeleteFunc(paths, func(path string) bool {
		_, err := strconv.Atoi(filepath.Base(path))
		return err != nil
	})
	self, _ := os.Readlink("/proc/self")
	pidNamespace, _ := os.Readlink(ownThread + "/ns/pid")
	// Only the initial network namespace has this sysctl.
	initialNetwork := unix.Access("/proc/sys/net/core/netdev_max_backlog", unix.F_OK) == nil
	switch {
	case self != strconv.Itoa(os.Getpid()):
		err = errors.New("/proc is not that of this PID namespace")
	case initialNetwork && pidNamespace != initialPIDNamespace:
		err = errors.New("this process shares the machine's network namespace but not its PID namespace")
	case !slices.Contains(paths, "/proc/1"):
		err = errors.New("/proc hides other processes")
	}
	return paths, err
}

// runningAdds returns the container IDs for which another process runs a CNI ADD.
func runningAdds(ctx context.Context) (map[string]bool, error) {
	adding := map[string]bool{}
	processes, failure := listProcesses()
	for _, process := range processes {
		if ctx.Err() != nil || process == fmt.Sprint("/proc/", os.Getpid()) {
			continue
		}
		environ, err := os.ReadFile(process + "/environ")
		failure = cmp.Or(failure, unlessGone(process, err))
		id, isAdd := "", false
		for variable := range bytes.SplitSeq(environ, []byte{0}) {
			if value, ok := bytes.CutPrefix(variable, []byte("CNI_CONTAINERID=")); ok {
				id = string(value)
			}
			isAdd = isAdd || string(variable) == "CNI_COMMAND=ADD"
		}
		if isAdd && id != "" {
			adding[id] = true
		}
	}
	return adding, failure
}

// unlessGone drops an error that only means that a file has gone, or the thread that
// it belongs to. The kernel reports the latter in several ways, EACCES among them.
func unlessGone(thread string, err error) error {
	gone := func(err error) bool {
		return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ESRCH)
	}
	if err == nil || gone(err) {
		return nil
	}
	// A thread that is exiting has no memory.
	sizes, statErr := os.ReadFile(thread + "/statm")
	if gone(statErr) || bytes.HasPrefix(sizes, []byte("0 ")) {
		return nil
	}
	return err
}

// unlessForeign drops the refusal of a network namespace that lies outside our user
// namespace, and so is no container of this host. A refusal can mean only that if we
// have the capabilities, and are not in the user namespace that contains all others.
func unlessForeign(err error) error {
	if !errors.Is(err, os.ErrPermission) {
		return err
	}
	const needed = 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_SYS_ADMIN
	var caps [2]unix.CapUserData
	capsErr := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	capable := capsErr == nil && caps[0].Effective&needed == needed
	name, nameErr := os.Readlink(ownThread + "/ns/user")
	nested := nameErr == nil && name != initialUserNamespace
	if capable && nested {
		return nil
	}
	return err
}

func listDir(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	paths := make([]string, len(entries))
	for i, entry := range entries {
		paths[i] = dir + "/" + entry.Name()
	}
	return paths, err
}
