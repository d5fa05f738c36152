package lab

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/containernetworking/plugins/pkg/ns"
)

// Netns is a network namespace: the host's, a container's or a neighbour's.
type Netns struct {
	h    *Host
	Name string
	// File is the namespace's path. It is empty for the host.
	File    string
	servers []io.Closer
}

// NewNetns creates an empty namespace.
func (h *Host) NewNetns(name string) *Netns {
	h.T.Helper()
	n := &Netns{h: h, Name: name, File: "/run/netns/" + name}
	out, err := exec.CommandContext(h.T.Context(), "ip", "netns", "add", name).CombinedOutput()
	if err != nil {
		h.T.Fatalf("ip netns add: %v: %s", err, out)
	}
	return n
}

// NetnsAt returns a namespace that another program made. Its servers answer with name.
func (h *Host) NetnsAt(name, path string) *Netns { return &Netns{h: h, Name: name, File: path} }

// Command prepares a program to run in the namespace.
func (n *Netns) Command(argv ...string) *exec.Cmd {
	if n.File != "" {
		argv = append([]string{"nsenter", "--net=" + n.File}, argv...)
	}
	return exec.CommandContext(n.h.T.Context(), argv[0], argv[1:]...)
}

// Try runs a shell script, which stops at its first error, and returns its output.
func (n *Netns) Try(script string) (string, error) {
	var stderr strings.Builder
	cmd := n.Command("sh", "-ec", script)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("in %s: %s: %w: %s%s", n.Name, script, err, out, stderr.String())
	}
	return string(out), err
}

// Sh is Try for a script that must succeed.
func (n *Netns) Sh(script string) string {
	n.h.T.Helper()
	out, err := n.Try(script)
	n.h.Must(err)
	return out
}

// Do runs f on a thread inside the namespace.
func (n *Netns) Do(f func() error) error {
	if n.File == "" {
		return f()
	}
	return ns.WithNetNSPath(n.File, func(ns.NetNS) error { return f() })
}

// Sysctl sets a value, named by its path below /proc/sys.
func (n *Netns) Sysctl(key, value string) {
	n.h.T.Helper()
	n.h.Must(n.Do(func() error { return os.WriteFile("/proc/sys/"+key, []byte(value), 0o600) }))
}

// Unmount removes the namespace's path. Its servers keep it alive, as a task that
// is still running would.
func (n *Netns) Unmount() {
	n.h.T.Helper()
	n.h.Must(errors.Join(syscall.Unmount(n.File, syscall.MNT_DETACH), os.Remove(n.File)))
}

// StopServing closes the namespace's servers.
func (n *Netns) StopServing() {
	for _, server := range n.servers {
		_ = server.Close()
	}
	n.servers = nil
}
