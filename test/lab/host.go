package lab

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// Firewall is a backend together with the iptables variant on the host.
type Firewall string

// The firewalls that tests run on.
const (
	IPTablesNFT    Firewall = "iptables-nft"
	IPTablesLegacy Firewall = "iptables-legacy"
	NFTables       Firewall = "nftables"
)

// Backend returns the value of the backend key.
func (f Firewall) Backend() string {
	backend, _, _ := strings.Cut(string(f), "-")
	return backend
}

const shadowDir = "/run/lab/shadow"

// Host is the sandbox, seen as a machine that runs containers.
type Host struct {
	*Netns
	T        *testing.T
	Firewall Firewall
	// Path is CNI_PATH. Its first directory is for Shadow.
	Path []string
	// LAN and Far are set by Connect.
	LAN, Far *Netns

	markers markers
	// flows counts the sockets dialled so far.
	flows atomic.Uint32
}

// Each runs body on a new host for each backend and iptables variant.
func Each(t *testing.T, body func(h *Host)) {
	t.Helper()
	On(t, []Firewall{IPTablesNFT, IPTablesLegacy, NFTables}, body)
}

// Both runs body on a new host for each backend.
func Both(t *testing.T, body func(h *Host)) {
	t.Helper()
	On(t, []Firewall{IPTablesNFT, NFTables}, body)
}

// On runs body on a new host for each of the firewalls.
func On(t *testing.T, firewalls []Firewall, body func(h *Host)) {
	t.Helper()
	Parallel(t)
	for _, firewall := range Sample(t, firewalls) {
		t.Run(string(firewall), func(t *testing.T) {
			if Isolate(t) {
				body(NewHost(t, firewall))
			}
		})
	}
}

// NewHost sets up the sandbox that the caller is in.
func NewHost(t *testing.T, firewall Firewall) *Host {
	t.Helper()
	h := &Host{T: t, Firewall: firewall, Path: []string{shadowDir, BinDir(), StockDir()}}
	h.Netns = &Netns{h: h, Name: "host"}
	h.Must(os.MkdirAll(h.Path[0], 0o755))
	h.Must(os.MkdirAll("/run/lab/bin", 0o755))
	h.Must(os.Setenv("PATH", "/run/lab/bin:"+os.Getenv("PATH")))
	variant := "nft"
	if firewall == IPTablesLegacy {
		variant = "legacy"
	}
	h.UseIPTables(variant)
	h.Sh("ip link set lo up")
	h.Sysctl("net/ipv4/ip_forward", "0") // a new namespace inherits the machine's
	return h
}

// UseIPTables makes the iptables commands those of a variant, "nft" or "legacy".
func (h *Host) UseIPTables(variant string) {
	multi, err := exec.LookPath("xtables-" + variant + "-multi")
	h.Must(err)
	for _, command := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			link := "/run/lab/bin/" + command + suffix
			_ = os.Remove(link)
			h.Must(os.Symlink(multi, link))
		}
	}
}

// Hide makes programs impossible to run in the sandbox.
func (h *Host) Hide(programs ...string) {
	for _, program := range programs {
		path, err := exec.LookPath(program)
		h.Must(err)
		h.Must(syscall.Mount("/dev/null", path, "", syscall.MS_BIND, ""))
	}
}

// PrivateEtc makes writes below /etc stay in the sandbox.
func (h *Host) PrivateEtc() {
	h.T.Helper()
	h.Sh(`[ ! -d /run/lab/etc ] || exit 0; mkdir /run/lab/etc /run/lab/real-etc; mount --rbind /etc /run/lab/real-etc
		find /run/lab/real-etc/* -maxdepth 0 ! -name nomad-bridge-cni \
			\( -type l -exec cp -Pt /run/lab/etc {} + -o -exec ln -st /run/lab/etc {} + \)
		mount --bind /run/lab/etc /etc`)
}

// Must ends the test on an error.
func (h *Host) Must(err error) {
	h.T.Helper()
	if err != nil {
		h.T.Fatal(err)
	}
}

// Write creates a file and its directory.
func (h *Host) Write(path, content string, mode os.FileMode) {
	h.T.Helper()
	h.Must(os.MkdirAll(filepath.Dir(path), 0o755))
	// A fork in another goroutine would inherit the open file and make it unrunnable.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	h.Must(os.WriteFile(path, []byte(content), mode))
}

// Shadow puts a shell script in front of a plugin, to make it fail or hang. The
// script finds the real one in $REAL and its input in $INPUT; `real` runs it.
func (h *Host) Shadow(plugin, script string) (remove func()) {
	path := filepath.Join(shadowDir, plugin)
	h.Write(path, "#!/bin/sh\nREAL="+filepath.Join(h.Path[len(h.Path)-1], plugin)+"\nINPUT=$(cat)\n"+
		`real() { printf %s "$INPUT" | "$REAL"; }`+"\n"+
		`fail() { echo '{"code": 999, "msg": "'"$1"'"}'; exit 1; }`+"\n"+script+"\n", 0o755)
	return func() { h.Must(os.Remove(path)) }
}

// Start runs a program until the test ends or stop is called.
func (h *Host) Start(cmd *exec.Cmd) (stop func()) {
	h.T.Helper()
	var out bytes.Buffer
	if cmd.Stdout == nil {
		cmd.Stdout, cmd.Stderr = &out, &out
	}
	cmd.WaitDelay = time.Second
	h.Must(cmd.Start())
	stop = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	h.T.Cleanup(func() {
		if stop(); h.T.Failed() && out.Len() > 0 {
			h.T.Logf("%s ends with:\n%s", cmd, out.Bytes()[max(0, out.Len()-2000):])
		}
	})
	return stop
}

// Eventually waits for what the kernel or another process does in its own time.
func (h *Host) Eventually(condition func() error) {
	h.T.Helper()
	var err error
	for deadline := time.Now().Add(patience(10 * time.Second)); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if err = condition(); err == nil {
			return
		}
	}
	h.T.Fatal(err)
}

// The addresses that Connect gives out.
const (
	Uplink = "uplink0"

	HostV4   = "192.0.2.10"
	HostV6   = "2001:db8:1::10"
	LANV4    = "192.0.2.50"
	LANV6    = "2001:db8:1::50"
	RouterV4 = "192.0.2.254"
	RouterV6 = "2001:db8:1::fe"
	FarV4    = "198.51.100.2"
	FarV6    = "2001:db8:2::2"
)

// Connect gives the host a LAN, whose one other machine also routes to a far one.
// Neither has a route to containers behind the host. Both serve as Serve does.
//
//	host uplink0 ---- eth0 LAN wan0 ---- eth0 Far
func (h *Host) Connect() {
	h.LAN, h.Far = h.NewNetns("lan"), h.NewNetns("far")
	for _, n := range []*Netns{h.LAN, h.Far} {
		n.Sysctl("net/ipv6/conf/default/accept_dad", "0")
	}
	h.Sh(`ip link add uplink0 type veth peer name eth0 netns lan
		echo 0 >/proc/sys/net/ipv6/conf/uplink0/accept_dad
		ip -batch - <<-END
		addr add ` + HostV4 + `/24 dev uplink0
		addr add ` + HostV6 + `/64 dev uplink0 nodad
		link set uplink0 up
		route add default via ` + RouterV4 + `
		route add default via ` + RouterV6 + `
		END
		ip -n lan -batch - <<-END
		link add wan0 type veth peer name eth0 netns far
		addr add ` + LANV4 + `/24 dev eth0
		addr add ` + RouterV4 + `/24 dev eth0
		addr add ` + LANV6 + `/64 dev eth0 nodad
		addr add ` + RouterV6 + `/64 dev eth0 nodad preferred_lft 0
		addr add 198.51.100.1/24 dev wan0
		addr add 2001:db8:2::1/64 dev wan0 nodad
		link set lo up
		link set eth0 up
		link set wan0 up
		END
		ip -n far -batch - <<-END
		addr add ` + FarV4 + `/24 dev eth0
		addr add ` + FarV6 + `/64 dev eth0 nodad
		link set lo up
		link set eth0 up
		route add default via 198.51.100.1
		route add default via 2001:db8:2::1
		END`)
	h.LAN.Sysctl("net/ipv4/ip_forward", "1")
	h.LAN.Sysctl("net/ipv6/conf/all/forwarding", "1")
	h.LAN.Serve(Port)
	h.Far.Serve(Port)
	// A new link's IPv6 starts up to a second late.
	h.Eventually(func() error { _, err := h.Ask(UDP, FarV6, Port); return err })
}

// NeedLink skips the test if the kernel lacks a link type. The VM lane, whose
// kernel has them all, fails instead.
func (h *Host) NeedLink(kind string) {
	h.T.Helper()
	options := map[string]string{"vlan": "id 9", "bridge": "vlan_filtering 1"}
	_, err := h.Try("ip link add probe0 type veth peer name probe1; trap 'ip link del probe0' EXIT\n" +
		"ip link add probe2 link probe0 type " + kind + " " + options[kind] + "; ip link del probe2")
	h.Need(kind+" links", err)
}

// Need skips the test if err says that the kernel lacks a feature.
func (h *Host) Need(feature string, err error) {
	h.T.Helper()
	switch {
	case err == nil:
	case os.Getenv("LAB_VM") != "":
		h.T.Fatalf("the VM's kernel lacks %s: %v", feature, err)
	default:
		h.T.Skipf("this kernel lacks %s; `make test-vm` runs the test", feature)
	}
}
