package lab

import (
	"errors"
	"fmt"
	"os"
	"syscall"
)

// UnderInit makes the rest of the test the child of an init that collects orphans, as a
// runtime is on a real host. Otherwise the test is its sandbox's PID 1. Call it first:
// the test starts over in the new process.
func UnderInit() {
	if os.Getpid() != 1 {
		return
	}
	child, err := syscall.ForkExec("/proc/self/exe", os.Args, &syscall.ProcAttr{Env: append(os.Environ(), furnishedVariable+"=1"), Files: []uintptr{0, 1, 2}})
	for err == nil || errors.Is(err, syscall.EINTR) {
		var status syscall.WaitStatus
		var pid int
		if pid, err = syscall.Wait4(-1, &status, 0, nil); pid == child {
			syscall.Exit(status.ExitStatus()) // package testing forbids os.Exit
		}
	}
	fmt.Fprintln(os.Stderr, "init:", err)
	syscall.Exit(1)
}

// furnishedVariable tells the child that its init has set the sandbox up.
const furnishedVariable = "LAB_FURNISHED"

// isUnderInit reports whether this process is the one that UnderInit has started in a sandbox.
func isUnderInit() bool { return os.Getppid() == 1 && os.Getenv(furnishedVariable) != "" }
