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
	family  model.Family
	name    string
	path    string
	variant Variant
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

var errNotInstalled = errors.New(`not installed; install it, or set "backend": "nftables"`)

// find returns a family's command. It starts a process only if that is a wrapper of some kind.
func find(ctx context.Context, family model.Family) (command, error) {
	return findNamed(ctx, family, Program(family))
}

func findNamed(ctx context.Context, family model.Family, name string) (command, error) {
	c := command{family: family, name: name}
	path, err := exec.LookPath(name)
	if err != nil {
		return c, fmt.Errorf("%s is %w", name, errNotInstalled)
	}
	c.path = path

	// The name of the binary tells the variant, or else what it prints as its version.
	target, _ := filepath.EvalSymlinks(path)
	evidence := filepath.Base(target)
	if strings.HasPrefix(evidence, "xtables-") {
		c.multi = target
	} else {
		evidence, err = run(ctx, path, name, "", "--version")
		if err != nil {
			return c, err
		}
	}
	c.variant = Legacy
	if strings.Contains(evidence, "nft") || strings.Contains(evidence, "nf_tables") {
		c.variant = NFT
	}
	return c, nil
}

// sibling runs the command's -save or -restore program. It must be of the same
// variant, which the one that PATH leads to need not be.
func (c command) sibling(ctx context.Context, suffix, stdin string, args ...string) (string, error) {
	path := c.multi
	if path == "" {
		var err error
		path, err = exec.LookPath(c.name + "-" + string(c.variant) + suffix)
		if err != nil {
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

func (c command) restore(ctx context.Context, input string) (string, error) {
	out, err := c.sibling(ctx, "-restore", input, "--noflush", "--wait", strconv.Itoa(lockWait))
	if err != nil && SaysTooLarge(err.Error()) {
		err = fmt.Errorf("%w; the netlink buffers of an unprivileged container are too small, "+
			"and `doctor` says which sysctls to raise", err)
	}
	return out, err
}

// SaysTooLarge reports whether iptables-restore's output says that a transaction did not fit
// the netlink buffer. It gives EMSGSIZE only in the words of its C library, glibc or musl.
func SaysTooLarge(output string) bool {
	return strings.Contains(output, "Message too long") || strings.Contains(output, "Message too large")
}

// write carries out a script.
func (c command) write(ctx context.Context, s script) error {
	// Declaring a chain to iptables-restore would empty it if a stock plugin has just
	// made it.
	err := c.ensure(ctx, sharedSet{chains: s.shared})
	if err == nil && len(s.tables) > 0 {
		_, err = c.restore(ctx, s.String())
	}
	return errors.Join(err, c.deleteHidden(ctx, s.hidden))
}

// run returns what the program printed, even if it failed.
func run(ctx context.Context, path, name, stdin string, args ...string) (string, error) {
	// Pdeathsig fires when the forking thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Args[0] = name
	cmd.Stdin = strings.NewReader(stdin)
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	if err := cmd.Run(); err != nil {
		return stdout.String(), errors.Join(fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes())), context.Cause(ctx))
	}
	return stdout.String(), nil
}

// ExtendPath appends the directories that hold iptables and modprobe to PATH.
// Runtimes often lack them, and we and the stock plugins search PATH.
func ExtendPath() error {
	path := os.Getenv("PATH")
	for _, dir := range []string{"/usr/local/sbin", "/usr/sbin", "/sbin"} {
		if !strings.Contains(":"+path+":", ":"+dir+":") {
			path = strings.TrimPrefix(path+":"+dir, ":")
		}
	}
	return os.Setenv("PATH", path)
}
