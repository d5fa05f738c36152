// Package iptables makes the iptables ruleset match a model.Rules, through
// whichever variant, legacy or nft, the host's iptables command is.
//
// The chains that stock plugins share are made through go-iptables, rule by
// rule, because other programs write them too. Everything else is compared
// with one iptables-save and changed with one iptables-restore.
package iptables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/model"
)

// lockWait bounds the wait for the legacy variant's xtables lock, in seconds.
const lockWait = 10

// Variant is the kernel interface behind the iptables command.
type Variant string

// The two variants. Each is blind to the other's rules.
const (
	Legacy Variant = "legacy"
	NFT    Variant = "nft"
)

// command is the iptables or ip6tables program.
type command struct {
	family model.Family
	name   string
	path   string
	// multi is the binary that holds all programs of the variant, if known.
	multi string
}

// Program returns the name of a family's command.
func Program(family model.Family) string {
	if family == model.IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

func find(family model.Family) (command, error) {
	c := command{family: family, name: Program(family)}
	var err error
	if c.path, err = exec.LookPath(c.name); err != nil {
		return c, fmt.Errorf(`%s is not installed; install it, or set "backend": "nftables"`, c.name)
	}
	if target, err := filepath.EvalSymlinks(c.path); err == nil && strings.HasPrefix(filepath.Base(target), "xtables-") {
		c.multi = target
	}
	return c, nil
}

// Installed reports whether the host has an iptables command.
func Installed() bool {
	_, err := find(model.IPv4)
	return err == nil
}

// Usable reports whether the iptables command can reach and read the tables that
// its backend needs.
func Usable(ctx context.Context) bool {
	c, err := find(model.IPv4)
	if err == nil {
		_, err = run(ctx, c.path, c.name, "", "--wait", strconv.Itoa(lockWait), "-t", "nat", "-S", "POSTROUTING")
	}
	return err == nil && Legible(ctx)
}

// Legible reports whether no family's listing has a Fault.
func Legible(ctx context.Context) bool {
	return !slices.ContainsFunc(model.Families[:], func(family model.Family) bool {
		listing, _, _ := List(ctx, family) // a family that cannot be listed has no such fault
		return listing.Fault() != nil
	})
}

// variant costs a process only if the command is a wrapper of some kind.
func (c command) variant(ctx context.Context) (Variant, error) {
	evidence := filepath.Base(c.multi)
	if c.multi == "" {
		out, err := run(ctx, c.path, c.name, "", "--version")
		if err != nil {
			return "", err
		}
		evidence = out
	}
	if strings.Contains(evidence, "nft") || strings.Contains(evidence, "nf_tables") {
		return NFT, nil
	}
	return Legacy, nil
}

// sibling runs the command's -save or -restore program. It must be of the same
// variant, which the one that PATH leads to need not be.
func (c command) sibling(ctx context.Context, suffix, stdin string, args ...string) (string, error) {
	path := c.multi
	if path == "" {
		variant, err := c.variant(ctx)
		if err != nil {
			return "", err
		}
		if path, err = exec.LookPath(c.name + "-" + string(variant) + suffix); err != nil {
			path = c.name + suffix
		}
	}
	return run(ctx, path, c.name+suffix, stdin, args...)
}

func (c command) list(ctx context.Context) (Listing, error) {
	out, err := c.sibling(ctx, "-save", "")
	if err != nil {
		return nil, err
	}
	return Parse(out), nil
}

func (c command) restore(ctx context.Context, script string) error {
	_, err := c.sibling(ctx, "-restore", script, "--noflush", "--wait", strconv.Itoa(lockWait))
	return err
}

func run(ctx context.Context, path, name, stdin string, args ...string) (string, error) {
	// Pdeathsig fires when the forking thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Args[0] = name
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	if err := cmd.Run(); err != nil {
		return "", errors.Join(fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes())), context.Cause(ctx))
	}
	return stdout.String(), nil
}

// List returns one family's rules and the variant that holds them.
func List(ctx context.Context, family model.Family) (Listing, Variant, error) {
	c, err := find(family)
	if err != nil {
		return nil, "", err
	}
	variant, err := c.variant(ctx)
	if err != nil {
		return nil, "", err
	}
	listing, err := c.list(ctx)
	return listing, variant, err
}

// ExtendPath appends the directories that hold iptables and modprobe to PATH.
// Runtimes often lack them, and go-iptables and the stock plugins search PATH.
func ExtendPath() error {
	path := os.Getenv("PATH")
	for _, dir := range []string{"/usr/local/sbin", "/usr/sbin", "/sbin"} {
		if !strings.Contains(":"+path+":", ":"+dir+":") {
			path = strings.TrimPrefix(path+":"+dir, ":")
		}
	}
	return os.Setenv("PATH", path)
}
