// Package hosts tests the built binary beside the programs that share a host with it:
// Docker, firewalld, podman, containerd, Nebula and Consul. They are the real ones,
// which `make test-hosts` unpacks into build/ and each sandbox lays over its /usr.
package hosts

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// rootfs is a container's file system, with busybox alone.
const rootfs = "/run/lab/rootfs"

// idle is a container's command. It ends on SIGTERM, which sleep as PID 1 would ignore.
var idle = []string{"/bin/sh", "-c", "trap exit TERM; sleep 9999 & wait"}

// host is a connected sandbox on which the programs are installed, and none runs yet.
// The plugins are in /opt/cni/bin, and writes to /usr, /etc and /opt stay inside.
type host struct{ *lab.Host }

// both runs body on a new host for each backend.
func both(t *testing.T, body func(h *host)) {
	t.Helper()
	on(t, []lab.Firewall{lab.IPTablesNFT, lab.NFTables}, body)
}

// on runs body on a new host for each of the firewalls.
func on(t *testing.T, firewalls []lab.Firewall, body func(h *host)) {
	t.Helper()
	lab.Parallel(t)
	for _, firewall := range lab.Sample(t, firewalls) {
		t.Run(string(firewall), func(t *testing.T) {
			if lab.IsolateWithCgroups(t) {
				body(newHost(t, firewall))
			}
		})
	}
}

func newHost(t *testing.T, firewall lab.Firewall) *host {
	t.Helper()
	h := newUnconnectedHost(t, firewall)
	h.Connect()
	return h
}

func newUnconnectedHost(t *testing.T, firewall lab.Firewall) *host {
	t.Helper()
	// A developer's DOCKER_HOST, CONSUL_HTTP_ADDR or proxy would lead out of the sandbox.
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); name != "NOMAD_BIN" && !strings.HasPrefix(name, "LAB_") {
			os.Unsetenv(name)
		}
	}
	for name, value := range map[string]string{
		"PATH": "/usr/sbin:/usr/bin:/sbin:/bin:/opt/cni/bin", "HOME": "/run/lab", "TMPDIR": "/run/lab", "NETCONFPATH": lab.ConfDir,
	} {
		t.Setenv(name, value)
	}
	h := &host{lab.NewHost(t, firewall)}
	h.Must(h.Command("sh", "-ec", `
		# Only the sysctls below net/ belong to the sandbox.
		for dir in /proc/sys/kernel /proc/sys/vm /proc/sys/fs; do mount --bind -o ro $dir $dir; done
		for dir in /var/log /dev/shm; do mount -t tmpfs tmpfs $dir; done`).Run())
	packages := filepath.Join(lab.Root(), "build", "hosts")
	h.overlay("/usr", packages+"/usr")
	h.overlay("/etc", packages+"/etc")
	h.overlay("/opt")
	h.Sh(`rm -rf /etc/resolv.conf /etc/cni /etc/docker /etc/nomad.d /etc/nomad-bridge-cni /opt/cni
		echo nameserver ` + lab.LANV4 + ` >/etc/resolv.conf
		mkdir -p /opt/cni/bin /etc/cni/net.d ` + lab.ConfDir + ` ` + rootfs + `/bin ` + rootfs + `/etc
		ln -s '` + lab.BinDir() + `'/* '` + lab.StockDir() + `'/* /opt/cni/bin/
		cp "$(find -H '` + packages + `' -type f -path '*/bin/busybox')" ` + rootfs + `/bin/
		chroot ` + rootfs + ` /bin/busybox --install -s /bin`)
	lab.ReapOrphans("")
	return h
}

// overlay lays further directories over one, and keeps what is written to it in memory.
func (h *host) overlay(dir string, layers ...string) {
	h.T.Helper()
	upper, work := "/run/lab/overlay"+dir+"/upper", "/run/lab/overlay"+dir+"/work"
	h.Must(errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)))
	options := "lowerdir=" + strings.Join(append(layers, dir), ":") + ",upperdir=" + upper + ",workdir=" + work
	h.Must(syscall.Mount("overlay", dir, "overlay", 0, options))
}

// run runs a program that must succeed, and returns its output without the last newline.
func (h *host) run(argv ...string) string {
	h.T.Helper()
	out, err := h.try(argv...)
	h.Must(err)
	return out
}

// try is run for a program that may fail. The error has what it complained of.
func (h *host) try(argv ...string) (string, error) {
	out, err := h.Command(argv...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = errors.Join(errors.New(strings.Join(argv, " ")+": "+string(out)+string(exit.Stderr)), err)
	}
	return strings.TrimSuffix(string(out), "\n"), err
}

// await is Eventually at the pace of a daemon that starts on a busy machine.
func (h *host) await(condition func() error) {
	h.T.Helper()
	var err error
	for deadline := time.Now().Add(90 * time.Second); time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		if err = condition(); err == nil {
			return
		}
	}
	h.T.Fatal(err)
}

// awaitSuccess waits until a program succeeds.
func (h *host) awaitSuccess(argv ...string) {
	h.T.Helper()
	h.await(func() error { _, err := h.try(argv...); return err })
}

// operate runs an operator's command that must succeed.
func (h *host) operate(args ...string) string {
	h.T.Helper()
	return h.run(append([]string{lab.Binary()}, args...)...)
}

// finding is what doctor reports.
type finding struct {
	Severity, Code, Cause, Fix string
	Details                    []string
}

// doctor returns the findings, whatever the exit status.
func (h *host) doctor(args ...string) []finding {
	h.T.Helper()
	out, err := h.try(append([]string{lab.Binary(), "doctor", "--json"}, args...)...)
	var report struct{ Findings []finding }
	if json.Unmarshal([]byte(out), &report) != nil {
		h.T.Fatalf("doctor printed %q: %v", out, err)
	}
	return report.Findings
}

// healthy fails the test if doctor finds an error.
func (h *host) healthy(args ...string) {
	h.T.Helper()
	if errs := slices.DeleteFunc(h.doctor(args...), func(f finding) bool { return f.Severity != "error" }); len(errs) > 0 {
		h.T.Errorf("doctor finds errors: %+v", errs)
	}
}

// finds returns doctor's finding of a code, and ends the test if there is none.
func (h *host) finds(code string, args ...string) finding {
	h.T.Helper()
	findings := h.doctor(args...)
	at := slices.IndexFunc(findings, func(f finding) bool { return f.Code == code })
	if at < 0 {
		h.T.Fatalf("doctor does not find %s, but %+v", code, findings)
	}
	return findings[at]
}

// serveIn starts the lab's servers in the network namespace of a process. They keep
// that namespace alive until StopServing.
func (h *host) serveIn(name, pid string) *lab.Netns {
	h.T.Helper()
	n := h.NetnsAt(name, "/proc/"+pid+"/ns/net")
	n.Serve(lab.Port)
	return n
}

func equal[T comparable](h *host, what string, got, want T) {
	h.T.Helper()
	if got != want {
		h.T.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func contains(h *host, text string, phrases ...string) {
	h.T.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			h.T.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}
