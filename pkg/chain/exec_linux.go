package chain

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

const (
	maxStdout = 4 << 20
	maxStderr = 2 << 10
	// pipeDelay bounds the wait for output that a plugin's children hold open.
	pipeDelay = 250 * time.Millisecond
)

// Find returns the first executable called name in dirs. It passes over the
// running program, so a plugin may stand in for another under the same name.
// Its error wraps the cause, and adds what to do about it.
func Find(name string, dirs []string) (string, error) {
	self, _ := os.Stat("/proc/self/exe") // without /proc nothing is passed over
	return find(name, dirs, self)
}

// program returns the path of a step's plugin.
func (r *Runner) program(step Step) (string, error) {
	if r.AsRuntime {
		return find(step.Type, r.Path, nil)
	}
	return Find(step.Type, r.Path)
}

// find passes over self, which may be nil.
func find(name string, dirs []string, self os.FileInfo) (string, error) {
	if name == "" || strings.ContainsAny(name, "/\x00") {
		return "", fmt.Errorf("%w; give the name of a file in CNI_PATH", fmt.Errorf("%q is not a plugin name", name))
	}
	note := ""
	for _, dir := range dirs {
		path, err := filepath.Abs(filepath.Join(dir, name))
		if err != nil || dir == "" {
			continue
		}
		info, err := os.Stat(path)
		switch {
		case err != nil || !info.Mode().IsRegular():
		case self != nil && os.SameFile(info, self):
			note = fmt.Sprintf(" (%s is this program itself)", path)
		case info.Mode()&0o111 == 0:
			note = fmt.Sprintf(" (%s is not executable)", path)
		default:
			return path, nil
		}
	}
	return "", fmt.Errorf("%w; install it there or add its directory to CNI_PATH",
		fmt.Errorf("no plugin %q in %s%s", name, strings.Join(dirs, ", "), note))
}

// execute runs one plugin to its end and returns its standard output.
func (r *Runner) execute(ctx context.Context, v verb, step Step, stdin io.Reader) ([]byte, error) {
	path, err := r.program(step)
	if err != nil {
		return nil, err
	}
	// Pdeathsig fires when the forking thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	stdout, stderr := &capped{limit: maxStdout}, &capped{limit: maxStderr}
	// An installer that is still writing the binary makes exec fail briefly.
	for attempt := range 5 {
		time.Sleep(time.Duration(attempt) * 50 * time.Millisecond)
		cmd := exec.CommandContext(ctx, path)
		cmd.Env = r.environment(v, step)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stderr
		if r.Stderr != nil {
			cmd.Stderr = io.MultiWriter(stderr, r.Stderr)
		}
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
		cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
		cmd.WaitDelay = pipeDelay
		err = cmd.Run()
		if !errors.Is(err, syscall.ETXTBSY) {
			break
		}
	}
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return stdout.data, nil
	}
	if errors.Is(context.Cause(ctx), errUnused) {
		return nil, errUnused
	}
	if ctx.Err() != nil {
		return nil, errors.Join(unfinished(ctx), Reap(r.Tag))
	}
	reported := &types.Error{}
	if json.Unmarshal(stdout.data, reported) == nil && reported.Msg != "" {
		return nil, reported
	}
	// A plugin that crashed may have left children that are still at work.
	output := bytes.TrimSpace(slices.Concat(stderr.data, stdout.data[:min(len(stdout.data), maxStderr)]))
	return nil, errors.Join(types.NewError(types.ErrInternal, err.Error(), string(output)), Reap(r.Tag))
}

func unfinished(ctx context.Context) error {
	return fmt.Errorf("ended before it finished: %w", context.Cause(ctx))
}

func (r *Runner) environment(v verb, step Step) []string {
	// os/exec keeps the last value of a variable that is given twice.
	return slices.Concat(r.Env, []string{
		"CNI_COMMAND=" + v.name,
		"CNI_CONTAINERID=" + r.ContainerID,
		"CNI_NETNS=" + r.Netns,
		"CNI_IFNAME=" + step.IfName,
		"CNI_ARGS=" + step.Args,
		"CNI_PATH=" + strings.Join(r.Path, ":"),
		TagVariable + "=" + r.Tag,
	})
}

// capped keeps the start of a stream and discards the rest.
type capped struct {
	data  []byte
	limit int
}

func (c *capped) Write(p []byte) (int, error) {
	c.data = append(c.data, p[:min(len(p), c.limit-len(c.data))]...)
	return len(p), nil
}
