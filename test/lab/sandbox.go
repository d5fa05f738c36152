// Package lab builds throwaway hosts for tests: real namespaces, the built
// binary, the real stock plugins and real packets.
//
// A test body runs in a copy of the test process that has its own network, mount
// and PID namespaces, and a user namespace too unless it is root. When that copy
// ends, the kernel removes every link, rule, mount and process that it made.
package lab

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	// insideVariable names the test that a sandboxed copy is to run.
	insideVariable = "LAB_INSIDE"
	// prebuiltVariable skips the build, for a machine that has no compiler to spare.
	prebuiltVariable = "LAB_PREBUILT"
)

// Root returns the repository's directory.
func Root() string {
	dir, _ := os.Getwd()
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
}

// BinDir holds this project's binaries.
func BinDir() string { return filepath.Join(Root(), "bin") }

// StockDir holds the stock plugins and cnitool, at the versions in go.mod.
func StockDir() string { return filepath.Join(Root(), "build", "cni") }

// Binary returns the path of the plugin.
func Binary() string { return filepath.Join(BinDir(), "nomad-bridge-cni") }

// Main is a TestMain that builds the binaries first.
func Main(m *testing.M) {
	if os.Getenv(insideVariable) == "" && os.Getenv(prebuiltVariable) == "" {
		build := exec.CommandContext(context.Background(), "make", "--silent", "build", "stock", "featureless")
		build.Dir = Root()
		if out, err := build.CombinedOutput(); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n%s", build, err, out)
			os.Exit(1)
		}
	}
	os.Exit(m.Run())
}

// Parallel is t.Parallel for a test whose subtests each have a sandbox.
func Parallel(t *testing.T) {
	if os.Getenv(insideVariable) == "" {
		t.Parallel()
	}
}

// Isolate reports whether the caller is inside its sandbox. If not, it has just
// run the test in one and reported the outcome, and the caller must return.
func Isolate(t *testing.T) (inside bool) {
	t.Helper()
	return isolate(t, func(*syscall.SysProcAttr) {})
}

// isolate lets adjust change how the sandbox is made.
func isolate(t *testing.T, adjust func(*syscall.SysProcAttr)) (inside bool) {
	t.Helper()
	if os.Getenv(insideVariable) == t.Name() {
		if err := furnish(); err != nil {
			t.Fatalf("set up the sandbox: %v", err)
		}
		return true
	}
	t.Parallel()
	// Pdeathsig fires when the forking thread ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var out bytes.Buffer
	cmd := sandboxed(t)
	adjust(cmd.SysProcAttr)
	cmd.Stdout, cmd.Stderr = &out, &out
	if os.Getenv("LAB_STREAM") != "" {
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := cmd.Run(); err != nil {
			t.Fatal(err)
		}
		return false
	}
	switch err := cmd.Run(); {
	case errors.Is(err, os.ErrPermission):
		t.Fatalf("cannot create namespaces: %v; allow user namespaces, or run as root", err)
	case err != nil:
		t.Fatalf("%v\n%s", err, indent(out.String()))
	case strings.Contains(out.String(), "--- SKIP: "+t.Name()+" "):
		t.Skip(indent(out.String()))
	case !strings.Contains(out.String(), "--- PASS: "+t.Name()+" "):
		t.Fatalf("the sandbox did not run the test:\n%s", indent(out.String()))
	}
	if logged := indent(out.String()); logged != "" {
		t.Log(logged)
	}
	return false
}

func sandboxed(t *testing.T) *exec.Cmd {
	t.Helper()
	var pattern []string
	for part := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	args := []string{"-test.v", "-test.run=" + strings.Join(pattern, "/")}
	if deadline, ok := t.Deadline(); ok {
		args = append(args, "-test.timeout="+(time.Until(deadline)*19/20).String())
	}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") || f.Name == "test.short" {
			args = append(args, "-"+f.Name+"="+f.Value.String())
		}
	})
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), insideVariable+"="+t.Name())
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS,
		Pdeathsig:  syscall.SIGKILL,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd
}

// furnish gives the sandbox its own /proc, /sys, /run and /var/lib.
func furnish() error {
	if isUnderInit() {
		runtime.LockOSThread()
		return nil
	}
	if os.Getpid() != 1 {
		return errors.New(insideVariable + " is set outside a sandbox")
	}
	runtime.LockOSThread() // keeps this goroutine's thread out of containers
	if err := syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""); err != nil {
		return err
	}
	for _, m := range [][2]string{{"proc", "/proc"}, {"sysfs", "/sys"}, {"tmpfs", "/run"}, {"tmpfs", "/var/lib"}} {
		if err := syscall.Mount(m[0], m[1], m[0], 0, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m[1], err)
		}
	}
	// Tests paste doctor's fixes, and some of those write here.
	for _, dir := range []string{"/etc/sysctl.d", "/etc/modules-load.d"} {
		if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, ""); err != nil && !errors.Is(err, syscall.ENOENT) {
			return fmt.Errorf("mount %s: %w", dir, err)
		}
	}
	if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
		return err
	}
	// The plugin acts differently on a host that has Docker, as the machine may.
	if dockerd, err := exec.LookPath("dockerd"); err == nil {
		return syscall.Mount("/dev/null", dockerd, "", syscall.MS_BIND, "")
	}
	return nil
}

var chatter = regexp.MustCompile(`(?m)^\s*(=== \w+|--- (PASS|FAIL|SKIP):|PASS$|FAIL$).*\n?`)

// indent keeps what the sandboxed copy logged, and drops its own test report.
func indent(out string) string { return strings.TrimRight(chatter.ReplaceAllString(out, ""), "\n") }
