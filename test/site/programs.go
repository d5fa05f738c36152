package site

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"nomad-bridge-cni/test/lab"
)

// This file runs the project's binaries on a node.

// Program prepares one of them, with the sandbox's conflists and plugins.
func (n *Node) Program(name string, args ...string) *exec.Cmd {
	cmd := n.Command(append([]string{filepath.Join(lab.BinDir(), name)}, args...)...)
	cmd.Env = append(os.Environ(), "NETCONFPATH="+lab.ConfDir, "CNI_PATH="+strings.Join(n.site.Path, ":"))
	return cmd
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
	n.site.T.Helper()
	out, err := n.TryRun(name, args...)
	n.site.Must(err)
	return out
}

// StartAgent starts nomad-bridge-agent, and does not wait for it. kill ends it with SIGKILL.
func (n *Node) StartAgent(flags ...string) (process *os.Process, kill func()) {
	n.site.T.Helper()
	log, err := os.OpenFile(n.agentLog(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	n.site.Must(err)
	defer log.Close()
	if info, err := log.Stat(); err == nil && info.Size() == 0 {
		n.site.T.Cleanup(func() {
			if text := n.AgentLog(); n.site.T.Failed() {
				n.site.T.Logf("the log of %s's agent ends with:\n%s", n.Name, text[max(0, len(text)-3000):])
			}
		})
	}
	cmd := n.Program("nomad-bridge-agent", append([]string{"run"}, flags...)...)
	cmd.Stdout, cmd.Stderr = log, log
	kill = n.site.Start(cmd)
	return cmd.Process, kill
}

func (n *Node) agentLog() string { return "/run/lab/agent-" + n.Name + ".log" }

// AgentLog returns what the node's agents have written.
func (n *Node) AgentLog() string {
	text, _ := os.ReadFile(n.agentLog())
	return string(text)
}

// Container creates a container on the node that answers with its ID.
func (n *Node) Container(id string, hostPorts ...int) *lab.Container {
	n.site.T.Helper()
	n.Sh("ip netns add " + id)
	c := &lab.Container{Netns: n.NetnsAt(id, "/run/netns/"+id), ID: id, IfName: "eth0", Mappings: lab.Ports("", hostPorts...)}
	c.Serve(lab.Port)
	return c
}

// Call sends a CNI command for one of the node's containers. A successful ADD sets c.Result.
func (n *Node) Call(command string, network *lab.Network, c *lab.Container) error {
	prepared := network.Call(command, c).Setenv("CNI_NETNS", "/run/netns/"+c.ID)
	local, cmd := prepared.Cmd(), n.Command(prepared.Program)
	cmd.Stdin, cmd.Env = local.Stdin, local.Env
	out, err := lab.Output(cmd)
	if err == nil && command == "ADD" {
		err = json.Unmarshal(out, &c.Result)
	}
	return err
}

// Add is an ADD that must succeed. It returns c.
func (n *Node) Add(network *lab.Network, c *lab.Container) *lab.Container {
	n.site.T.Helper()
	n.site.Must(n.Call("ADD", network, c))
	return c
}

// Del is a DEL that must succeed.
func (n *Node) Del(network *lab.Network, c *lab.Container) {
	n.site.T.Helper()
	n.site.Must(n.Call("DEL", network, c))
}
