package site

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// Tool is nomad-bridge on a machine of the sandbox.
type Tool struct {
	Host    *lab.Host
	Machine *agent.Machine
	// Env is all of its environment but PATH.
	Env []string
}

// ToolRun is how one run has ended.
type ToolRun struct {
	Stdout, Stderr string
	Status         int
}

// String returns all that was printed, with the columns of tables one space apart.
func (r ToolRun) String() string {
	var lines []string
	for line := range strings.Lines(r.Stdout + r.Stderr) {
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	}
	return strings.Join(lines, "\n")
}

// With returns the tool with more variables, which override those that it has.
func (t Tool) With(env ...string) Tool {
	t.Env = append(t.Env[:len(t.Env):len(t.Env)], env...)
	return t
}

// Command prepares a run. Unless args have a --wait, a slow machine makes no node pass for silent.
func (t Tool) Command(args ...string) *exec.Cmd {
	cmd := t.Machine.Command(append([]string{filepath.Join(lab.BinDir(), "nomad-bridge"), "--wait", "60s"}, args...)...)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH")}, t.Env...)
	return cmd
}

// Try runs it, whatever its exit status.
func (t Tool) Try(args ...string) ToolRun {
	t.Host.T.Helper()
	var stdout, stderr strings.Builder
	cmd := t.Command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		t.Host.Must(err)
	}
	return ToolRun{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Exits fails the test unless a run has an exit status.
func (t Tool) Exits(status int, args ...string) ToolRun {
	t.Host.T.Helper()
	run := t.Try(args...)
	if run.Status != status {
		t.Host.T.Errorf("nomad-bridge %q has exited %d, and not %d:\n%s", args, run.Status, status, run)
	}
	return run
}

// ToolJSON is Exits with --json. It returns the document.
func ToolJSON[T any](t Tool, status int, args ...string) (document T) {
	t.Host.T.Helper()
	run := t.Exits(status, append(args, "--json")...)
	if err := json.Unmarshal([]byte(run.Stdout), &document); err != nil {
		t.Host.T.Fatalf("nomad-bridge %q: %v:\n%s", args, err, run)
	}
	return document
}
