package site

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"nomad-bridge-cni/test/lab"
)

// This file runs the project's binaries on a node.

// Program prepares one of them, with the sandbox's conflists and plugins.
func (n *Node) Program(name string, args ...string) *exec.Cmd {
	cmd := n.Command(append([]string{n.programPath(name)}, args...)...)
	cmd.Env = append(os.Environ(), "NETCONFPATH="+cmp.Or(n.ConfDir, lab.ConfDir), "CNI_PATH="+n.cniPath())
	if n.nomadConfig != "" {
		cmd.Env = append(cmd.Env, "NOMAD_CONFIG_PATH="+n.nomadConfig)
	}
	return cmd
}

func (n *Node) programPath(name string) string {
	return filepath.Join(cmp.Or(n.installDir, lab.BinDir()), name)
}

func (n *Node) cniPath() string { return cmp.Or(n.installDir, strings.Join(n.h.Path, ":")) }

// InstallRelease has the node run the last release from now on.
func (n *Node) InstallRelease() {
	n.h.T.Helper()
	n.installDir = "/run/lab/cni-" + n.Name
	n.h.InstallIn(n.installDir, lab.LastRelease)
}

// Upgrade replaces the release with this checkout's programs, and restarts the agent as
// a package does.
func (n *Node) Upgrade() {
	n.h.T.Helper()
	n.h.UpgradeIn(n.installDir)
	n.StopAgent()
	n.StartAgent()
}

// TryRun runs one of them, and returns all that it printed.
func (n *Node) TryRun(name string, args ...string) (string, error) {
	out, err := n.Program(name, args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("on %s: %s %q: %w:\n%s", n.Name, name, args, err, out)
	}
	return string(out), err
}

// Run is TryRun that must succeed.
func (n *Node) Run(name string, args ...string) string {
	n.h.T.Helper()
	out, err := n.TryRun(name, args...)
	n.h.Must(err)
	return out
}

// ProgramJSON is Run with --json. It returns the document.
func ProgramJSON[T any](n *Node, name string, args ...string) (document T) {
	n.h.T.Helper()
	out, err := n.Program(name, append(args, "--json")...).Output()
	if err := errors.Join(err, json.Unmarshal(out, &document)); err != nil {
		n.h.T.Fatalf("on %s: %s %q: %v:\n%s", n.Name, name, args, err, out)
	}
	return document
}

// StartAgent starts nomad-bridge-agent, and does not wait for it.
func (n *Node) StartAgent(flags ...string) {
	n.h.T.Helper()
	log, err := os.OpenFile(n.agentLog(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	n.h.Must(err)
	defer log.Close()
	if info, err := log.Stat(); err == nil && info.Size() == 0 {
		n.h.T.Cleanup(func() {
			if text := n.AgentLog(); n.h.T.Failed() {
				n.h.T.Logf("the log of %s's agent ends with:\n%s", n.Name, text[max(0, len(text)-1200):])
			}
		})
	}
	cmd := n.Program("nomad-bridge-agent", append([]string{"run"}, flags...)...)
	cmd.Stdout, cmd.Stderr = log, log
	n.killAgent = n.h.Start(cmd)
	n.agent = cmd.Process
}

// StopAgent ends it with SIGTERM, as systemd would, and waits until it has gone.
func (n *Node) StopAgent() {
	n.h.T.Helper()
	n.h.Must(n.agent.Signal(syscall.SIGTERM))
	n.h.Eventually(func() error {
		if pid, err := syscall.Wait4(n.agent.Pid, nil, syscall.WNOHANG, nil); pid == 0 || err != nil {
			return errors.Join(fmt.Errorf("the agent of %s has not ended", n.Name), err)
		}
		return nil
	})
}

// KillAgent ends it with SIGKILL.
func (n *Node) KillAgent() { n.killAgent() }

// AgentPID returns its process ID.
func (n *Node) AgentPID() int { return n.agent.Pid }

// ReloadAgent has it read its configuration again.
func (n *Node) ReloadAgent() {
	n.h.T.Helper()
	n.h.Must(n.agent.Signal(syscall.SIGHUP))
}

func (n *Node) agentLog() string { return "/run/lab/agent-" + n.Name + ".log" }

// AgentLog returns what the node's agents have written.
func (n *Node) AgentLog() string {
	text, _ := os.ReadFile(n.agentLog())
	return string(text)
}

// AgentTransactionsOf returns those that an agent at the level debug logs while work runs.
func (n *Node) AgentTransactionsOf(work func()) lab.Transactions {
	n.h.T.Helper()
	earlier := len(n.AgentLog())
	work()
	n.Sh("flock " + lab.HostLock + " true") // the kernel shows a change before its transaction has ended
	return lab.TransactionsIn(n.AgentLog()[earlier:])
}

// Container creates a container on the node that answers with its ID.
func (n *Node) Container(id string, hostPorts ...int) *lab.Container {
	n.h.T.Helper()
	n.Sh("ip netns add " + id)
	c := &lab.Container{Netns: n.NetnsAt(id, "/run/netns/"+id), ID: id, IfName: "eth0", Mappings: lab.Ports("", hostPorts...)}
	c.Serve(lab.Port)
	return c
}

// Call sends a CNI command for one of the node's containers. A successful ADD sets c.Result.
func (n *Node) Call(command string, network *lab.Network, c *lab.Container) error {
	prepared := network.Call(command, c).Setenv("CNI_NETNS", "/run/netns/"+c.ID).Setenv("CNI_PATH", n.cniPath())
	if command == "CHECK" && c.Result != nil {
		result, err := json.Marshal(c.Result)
		n.h.Must(err)
		prepared.Set("prevResult", string(result))
	}
	local, cmd := prepared.Cmd(), n.Command(n.programPath(Plugin))
	cmd.Stdin, cmd.Env = local.Stdin, local.Env
	out, err := lab.Output(cmd)
	if err == nil && command == "ADD" {
		err = json.Unmarshal(out, &c.Result)
	}
	return err
}

// Add is an ADD that must succeed. It returns c.
func (n *Node) Add(network *lab.Network, c *lab.Container) *lab.Container {
	n.h.T.Helper()
	n.h.Must(n.Call("ADD", network, c))
	return c
}

// Del is a DEL that must succeed.
func (n *Node) Del(network *lab.Network, c *lab.Container) {
	n.h.T.Helper()
	n.h.Must(n.Call("DEL", network, c))
}

// Configure gives the node a conflist that the others do not have. A running agent never reads half of it.
func (n *Node) Configure(network *lab.Network) {
	n.ConfDir = "/run/lab/net.d-" + n.Name
	file := filepath.Join(n.ConfDir, filepath.Base(network.File))
	n.h.Write(file+".new", string(network.List.Bytes), 0o644)
	n.h.Must(os.Rename(file+".new", file))
}

// ConfigureNomad gives the node's programs a configuration of Nomad's to read, from their next start.
func (n *Node) ConfigureNomad(hcl string) {
	n.nomadConfig = "/run/lab/nomad-" + n.Name + ".hcl"
	n.h.Write(n.nomadConfig, hcl, 0o644)
}
