package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"nomad-bridge-cni/pkg/lock"
)

// AgentAddress is where StartAgent has the agent listen, in the sandbox.
const AgentAddress = "127.0.0.1:9646"

const agentLog = "/run/lab/agent.log"

// Agent is a running nomad-bridge-agent.
type Agent struct {
	h *Host
	*os.Process
	// Kill ends it with SIGKILL, and waits.
	Kill   func()
	flags  []string
	notify *notifications
}

// AgentCmd prepares the agent's program, with the sandbox's conflists and plugins.
func (h *Host) AgentCmd(args ...string) *exec.Cmd {
	cmd := h.Command(append([]string{filepath.Join(BinDir(), "nomad-bridge-agent")}, args...)...)
	cmd.Env = append(os.Environ(), "NETCONFPATH="+ConfDir, "CNI_PATH="+strings.Join(h.Path, ":"))
	return cmd
}

// StartAgent starts it with further flags, and waits as systemd would until it is ready.
// It collects from the start, however lately the machine has booted.
func (h *Host) StartAgent(flags ...string) *Agent {
	h.T.Helper()
	return h.startAgent(flags, nil)
}

// Restart ends it with a signal and starts the next one, which inherits its stored sockets as under systemd.
func (a *Agent) Restart(signal syscall.Signal) *Agent {
	a.h.T.Helper()
	a.h.Must(a.Signal(signal))
	_, err := a.Wait()
	a.h.Must(err)
	return a.h.startAgent(a.flags, a.notify.takeStore())
}

func (h *Host) startAgent(flags []string, stored map[string]*os.File) *Agent {
	h.T.Helper()
	log, err := os.OpenFile(agentLog, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	h.Must(err)
	defer log.Close()
	cmd := h.AgentCmd(append([]string{"run", "--listen", AgentAddress, "--gc-delay", "0s"}, flags...)...)
	cmd.Stdout, cmd.Stderr = log, log
	notify, err := listenAsSystemd(cmd, stored)
	h.Must(err)
	kill := h.Start(cmd)
	a := &Agent{h: h, Process: cmd.Process, flags: flags, notify: notify}
	a.Kill = func() {
		kill()
		h.Must(notify.close())
	}
	h.T.Cleanup(func() {
		if text := a.Log(); h.T.Failed() {
			h.T.Logf("the agent's log ends with:\n%s", text[max(0, len(text)-6000):])
		}
	})
	a.Await("READY=1")
	return a
}

// Await waits for the agent's next word to systemd, which must be state.
func (a *Agent) Await(state string) {
	a.h.T.Helper()
	select {
	case told := <-a.notify.states:
		if told != state {
			a.h.T.Fatalf("the agent told systemd %q, want %q", told, state)
		}
	case <-time.After(patience(30 * time.Second)):
		a.h.T.Fatalf("the agent has not told systemd %q", state)
	}
}

// Pause stops it until a SIGCONT, at a moment when it does not hold the host lock.
func (a *Agent) Pause() {
	a.h.T.Helper()
	held, err := lock.Acquire(a.h.T.Context(), HostLock)
	a.h.Must(err)
	defer held.Release()
	a.h.Must(a.Signal(syscall.SIGSTOP))
	_, err = syscall.Wait4(a.Pid, nil, syscall.WUNTRACED, nil)
	a.h.Must(err)
}

// Terminate ends it as systemd would, and returns its exit status.
func (a *Agent) Terminate() int {
	a.h.T.Helper()
	a.h.Must(a.Signal(syscall.SIGTERM))
	state, err := a.Wait()
	a.h.Must(errors.Join(err, a.notify.close()))
	return state.ExitCode()
}

// Log returns what the sandbox's agents have written.
func (a *Agent) Log() string {
	text, _ := os.ReadFile(agentLog)
	return string(text)
}

// Get returns the status and the body of a page.
func (a *Agent) Get(path string) (status int, body string) {
	a.h.T.Helper()
	status, body, err := a.h.Get(AgentAddress, path)
	a.h.Must(err)
	return status, body
}

// Get fetches a page from an address in the sandbox.
func (h *Host) Get(address, path string) (status int, body string, err error) {
	request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, "http://"+address+path, nil)
	if err != nil {
		return 0, "", err
	}
	request.Close = true
	// The transport is one without the environment's proxy.
	response, err := (&http.Client{Transport: &http.Transport{}}).Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// Metric returns the sum of the series whose line holds the text, such as `calls_total{command="ADD"}`.
func (a *Agent) Metric(text string) (sum float64) {
	a.h.T.Helper()
	_, page := a.Get("/metrics")
	for line := range strings.Lines(page) {
		if line[0] != '#' && strings.Contains(line, text) {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64)
			a.h.Must(err)
			sum += value
		}
	}
	return sum
}

// AwaitMetric waits until Metric is at least as much.
func (a *Agent) AwaitMetric(text string, least float64) {
	a.h.T.Helper()
	a.h.Eventually(func() error {
		if got := a.Metric(text); got < least {
			return fmt.Errorf("%s is %v, want at least %v", text, got, least)
		}
		return nil
	})
}
