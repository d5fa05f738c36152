package helper

import (
	"fmt"
	"math"
	"syscall"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// FollowerName is the argv[0] under which this program finishes an ADD once the runtime's later
// plugins have run. Its one argument is the attachment's key.
const FollowerName = config.PluginName + "-follower"

// StartFollower starts that process. It gets none of our descriptors, so the runtime does not wait for it.
func StartFollower(key model.Key, env []string) error {
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) // Before Linux 5.11 it inherits any that the runtime has leaked.
	const closed = ^uintptr(0)                                       // Go's runtime opens /dev/null in their place.
	attr := &syscall.ProcAttr{Dir: "/", Env: env, Files: []uintptr{closed, closed, closed}, Sys: &syscall.SysProcAttr{Setpgid: true}}
	if _, err := syscall.ForkExec("/proc/self/exe", []string{FollowerName, string(key)}, attr); err != nil {
		return fmt.Errorf("start %s: %w", FollowerName, err)
	}
	return nil
}
