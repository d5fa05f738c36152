package bench

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// measureMemory records the highest peak of our process over a few ADDs and DELs.
// These calls are traced, and so are not timed.
func (h *host) measureMemory(running int) {
	f := figure{Row: row{memory, running}}
	h.repeat(3, func() {
		c := h.container(usualPorts)
		for _, v := range []verb{add, del} {
			_, err := h.driver.call(v, c, func(cmd *exec.Cmd) error {
				peak, err := peakMegabytes(cmd)
				f.Samples = append(f.Samples, peak)
				return err
			})
			h.Must(err)
		}
	})
	h.record(f)
}

// peakMegabytes runs a process and returns its own peak resident size.
//
// ru_maxrss will not do: it starts at the forking parent's size and takes in every
// child that was waited for. VmHWM has neither fault but ends with the process,
// so the process is stopped on its way out.
func peakMegabytes(cmd *exec.Cmd) (float64, error) {
	// The tracer is a thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	pid := cmd.Process.Pid
	if err := runUntilExit(pid); err != nil {
		return 0, errors.Join(fmt.Errorf("trace: %w", err), cmd.Process.Kill())
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err := errors.Join(err, unix.PtraceDetach(pid), cmd.Wait()); err != nil {
		return 0, err
	}
	var kibibytes float64
	_, value, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(value, &kibibytes)
	return kibibytes * 1024 / 1e6, err
}

// runUntilExit takes a traced process from its exec to the stop before its exit.
func runUntilExit(pid int) error {
	for {
		var status unix.WaitStatus
		_, err := unix.Wait4(pid, &status, 0, nil)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case !status.Stopped():
			return errors.New("the process ended without stopping")
		case status.TrapCause() == unix.PTRACE_EVENT_EXIT:
			return nil
		case status.StopSignal() == unix.SIGTRAP:
			err = errors.Join(unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACEEXIT), unix.PtraceCont(pid, 0))
		default:
			err = unix.PtraceCont(pid, int(status.StopSignal()))
		}
		if err != nil {
			return err
		}
	}
}

func TestPeakIsOfTheProcessAlone(t *testing.T) {
	const size, hungry = 40, "dd if=/dev/zero of=/dev/null count=1 bs=40000000"
	ballast := strings.Repeat("x", size*1e6)
	defer runtime.KeepAlive(ballast)
	for script, large := range map[string]bool{"exec " + hungry: true, hungry + "; true": false} {
		peak, err := peakMegabytes(exec.CommandContext(t.Context(), "sh", "-c", script))
		if err != nil || peak <= 0 || (peak >= size) != large {
			t.Errorf("%s: got %.1f MB (%v); want at least %d MB: %v", script, peak, err, size, large)
		}
	}
}
