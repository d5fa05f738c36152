package doctor

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/vishvananda/netns"
)

// inScratchNamespace runs try on a thread in a new and empty network namespace, and gives
// it that namespace's descriptor. The kernel then removes the namespace, with its rules.
func inScratchNamespace(try func(fd int) error) error {
	outcome := make(chan error)
	go func() {
		runtime.LockOSThread()
		restored, err := visitScratchNamespace(try)
		// A thread that is still locked ends with its goroutine, and runs no other code.
		if restored {
			runtime.UnlockOSThread()
		}
		outcome <- err
	}()
	return <-outcome
}

// visitScratchNamespace reports whether the thread is back in the namespace that it came from.
func visitScratchNamespace(try func(fd int) error) (restored bool, err error) {
	home, err := netns.Get()
	if err != nil {
		return true, fmt.Errorf("open the host's network namespace: %w", err)
	}
	defer home.Close()
	scratch, err := netns.New()
	if err != nil {
		return false, fmt.Errorf("create a network namespace: %w", err)
	}
	defer scratch.Close()
	tryErr := try(int(scratch))
	returnErr := netns.Set(home)
	return returnErr == nil, errors.Join(tryErr, returnErr)
}
