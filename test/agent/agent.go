// Package agent runs real Nomad servers and clients inside a lab sandbox, cut off
// from everything outside it.
//
//	if agent.Isolate(t) {
//		h := lab.NewHost(t, lab.IPTablesNFT)
//		server := agent.StartServer(h, agent.Config{})
//		client := agent.StartClient(h, agent.Config{Conflists: conflists}, server)
//		agent.Ready(server, client)
//		server.Submit(agent.Job("web", "cni/apps", 2))
//		allocs := server.Running("web", 2)
//	}
package agent

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/lab"
)

// Binary returns the Nomad binary that NOMAD_BIN names.
func Binary() string { return os.Getenv("NOMAD_BIN") }

// Need skips the test unless there is a Nomad to run.
func Need(t *testing.T) {
	t.Helper()
	if Binary() == "" {
		t.Skip("this test runs Nomad: set NOMAD_BIN to the absolute path of a nomad binary")
	}
}

// Isolate is Need followed by lab.Isolate.
func Isolate(t *testing.T) (inside bool) {
	t.Helper()
	Need(t)
	if !lab.Isolate(t) {
		return false
	}
	if err := lab.HideMachineCgroups(); err != nil {
		t.Fatal(err)
	}
	return true
}

// Agent is a Nomad server or client. It is killed when the test ends.
type Agent struct {
	// Config has its defaults filled in. Changes apply at the next Start.
	Config
	// API talks to this agent, from its machine.
	API *api.Client
	// Dir holds the agent's configuration, data and log. All machines see it.
	Dir string

	h       *lab.Host
	servers []*Agent // of a client
	process *os.Process
	exited  chan struct{}
}

// StartServer starts a server and does not wait for it.
func StartServer(h *lab.Host, config Config) *Agent {
	h.T.Helper()
	config.Name = cmp.Or(config.Name, "server")
	return launch(h, config, nil)
}

// StartClient starts a client and does not wait for it. It does wait for the
// servers, because a client that comes too early backs off for 15 s or more.
func StartClient(h *lab.Host, config Config, server *Agent, more ...*Agent) *Agent {
	h.T.Helper()
	servers := append([]*Agent{server}, more...)
	Ready(servers...)
	config.Name = cmp.Or(config.Name, "client")
	if config.CNIPath == nil {
		config.CNIPath = h.Path
	}
	return launch(h, config, servers)
}

func launch(h *lab.Host, config Config, servers []*Agent) *Agent {
	h.T.Helper()
	a := &Agent{Config: config, h: h, servers: servers, Dir: filepath.Join("/run/lab/nomad", config.Name)}
	a.Machine, a.Address = cmp.Or(a.Machine, Local(h)), cmp.Or(a.Address, "127.0.0.1")
	for _, server := range servers {
		if server.Machine.Netns == a.Machine.Netns {
			a.HTTPPort = cmp.Or(a.HTTPPort, 5646)
		}
	}
	a.HTTPPort = cmp.Or(a.HTTPPort, 4646)
	a.UseToken(a.Token)
	h.Must(lab.HideMachineCgroups())
	reapExecutors()
	h.T.Cleanup(func() {
		if a.Kill(); h.T.Failed() {
			complaints := complaint.FindAllString(a.Log(), -1)
			h.T.Logf("%s logged:\n%s", a.Name, strings.Join(complaints[max(0, len(complaints)-15):], "\n"))
		}
	})
	a.Start()
	return a
}

// reapExecutors does init's job for the executors of a stopped agent. A restarted
// agent waits for such a process to vanish when it stops the task, and a zombie never does.
var reapExecutors = sync.OnceFunc(func() { lab.ReapOrphans(filepath.Base(Binary())) })

var complaint = regexp.MustCompile(`(?m)^.*(\[WARN\]|\[ERROR\]|==> Error|panic:).*$`)

// URL returns the address of the HTTP API on the agent's own machine.
func (a *Agent) URL() string {
	scheme := "http"
	if a.TLS != nil {
		scheme = "https"
	}
	return scheme + "://127.0.0.1:" + strconv.Itoa(a.HTTPPort)
}

// UseToken replaces API with a client that sends an ACL token.
func (a *Agent) UseToken(token string) {
	a.h.T.Helper()
	machine := a.Machine
	client := &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = machine.Do(func() (err error) {
				conn, err = (&net.Dialer{}).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
		TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12},
	}}
	a.h.Must(api.ConfigureTLS(client, a.TLS))
	var err error
	a.Token = token
	a.API, err = api.NewClient(&api.Config{Address: a.URL(), SecretID: token, HttpClient: client})
	a.h.Must(err)
}

// ConfDir returns a client's cni_config_dir.
func (a *Agent) ConfDir() string { return filepath.Join(a.Dir, "net.d") }

// Command prepares a run of the nomad command against this agent.
func (a *Agent) Command(args ...string) *exec.Cmd {
	cmd := a.Machine.Command(append([]string{Binary()}, args...)...)
	// Nothing is inherited: a developer's NOMAD_, CONSUL_ or proxy settings point elsewhere.
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + a.Dir, "TMPDIR=" + a.Dir, "CHECKPOINT_DISABLE=1",
		"NOMAD_ADDR=" + a.URL(), "NOMAD_TOKEN=" + a.Token,
	}
	return cmd
}

// Start starts an agent that was stopped or killed, and does not wait for it.
func (a *Agent) Start() {
	a.h.T.Helper()
	role := a.serverHCL()
	if a.servers != nil {
		role = a.clientHCL()
		a.h.Must(os.RemoveAll(a.ConfDir()))
		a.h.Must(os.MkdirAll(a.ConfDir(), 0o755))
		for i, conflist := range a.Conflists {
			a.h.Write(filepath.Join(a.ConfDir(), strconv.Itoa(i)+".conflist"), conflist, 0o644)
		}
	}
	args := []string{"agent"}
	for i, text := range []string{a.baseHCL(), role, a.HCL, a.hermeticHCL()} {
		file := filepath.Join(a.Dir, strconv.Itoa(i)+".hcl")
		a.h.Write(file, text+"\n", 0o600)
		args = append(args, "-config", file)
	}
	log, err := os.OpenFile(filepath.Join(a.Dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	a.h.Must(err)
	defer log.Close()
	cmd := a.Command(args...)
	cmd.Stdout, cmd.Stderr = log, log
	a.h.Must(cmd.Start())
	exited := make(chan struct{})
	a.process, a.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
}

// PID returns the ID of the agent's process.
func (a *Agent) PID() int { return a.process.Pid }

// Signal sends a signal to the agent's process.
func (a *Agent) Signal(signal syscall.Signal) {
	a.h.T.Helper()
	a.h.Must(a.process.Signal(signal))
}

// Stop shuts the agent down in good order. A client's tasks keep running.
func (a *Agent) Stop() {
	a.h.T.Helper()
	a.Signal(syscall.SIGINT)
	select {
	case <-a.exited:
	case <-time.After(patience):
		a.h.T.Fatalf("%s did not stop", a.Name)
	}
}

// Kill ends the agent with SIGKILL. A client's tasks keep running.
func (a *Agent) Kill() {
	if a.process != nil {
		_ = a.process.Kill()
		<-a.exited
	}
}

// Restart stops the agent, starts it and waits until it is ready.
func (a *Agent) Restart() {
	a.h.T.Helper()
	a.Stop()
	a.Start()
	Ready(a)
}

// Log returns what the agent has logged, over all its starts.
func (a *Agent) Log() string {
	data, _ := os.ReadFile(filepath.Join(a.Dir, "log"))
	return string(data)
}

// AtLeast reports whether the agent's release is major.minor or later.
func (a *Agent) AtLeast(major, minor int) bool {
	a.h.T.Helper()
	out, err := a.Command("version").Output()
	a.h.Must(err)
	var gotMajor, gotMinor int
	_, err = fmt.Sscanf(string(out), "Nomad v%d.%d", &gotMajor, &gotMinor)
	a.h.Must(err)
	return cmp.Or(cmp.Compare(gotMajor, major), cmp.Compare(gotMinor, minor)) >= 0
}

// NodeID returns a client's node ID, or "" before its first start has made one.
func (a *Agent) NodeID() string {
	data, _ := os.ReadFile(filepath.Join(a.Dir, "data", "client", "client-id"))
	return strings.TrimSpace(string(data))
}

// BootstrapACL returns the management token of servers that have ACLs enabled,
// and makes each of them use it. Call it before Ready.
func BootstrapACL(servers ...*Agent) string {
	h := servers[0].h
	h.T.Helper()
	// With a token chosen here, a bootstrap whose answer is lost is not fatal.
	const token = "00000000-1111-4222-8333-444444444444"
	for _, server := range servers {
		server.UseToken(token)
	}
	Wait(h, func() error {
		if _, err := servers[0].API.Status().Leader(); err != nil {
			return err
		}
		_, _, bootstrapErr := servers[0].API.ACLTokens().BootstrapOpts(token, nil)
		if _, _, err := servers[0].API.ACLTokens().Self(nil); err != nil {
			return errors.Join(bootstrapErr, err)
		}
		return nil
	})
	return token
}
