package integration

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	feature "nomad-bridge-cni/internal/feature/policy"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	data "nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/test/lab"
)

// These tests call package liveness directly. They are here because they need namespaces.

// scanHost is a host with a bridge, br0, and containers in scanSubnet.
type scanHost struct{ *lab.Host }

var (
	scanSubnet = netip.MustParsePrefix("10.9.0.0/24")
	scanDepths = []liveness.Depth{liveness.Numbered, liveness.Named, liveness.Everything}
)

func onScanHost(t *testing.T, body func(h scanHost)) {
	t.Helper()
	if lab.Isolate(t) {
		h := scanHost{lab.NewHost(t, lab.NFTables)}
		h.Sh("ip link add br0 up type bridge")
		body(h)
	}
}

func scanAddr(n byte) netip.Addr { return netip.AddrFrom4([4]byte{10, 9, 0, n}) }

func scanClaim(id string, n byte) liveness.Subject {
	return liveness.Subject{ContainerID: id, IfName: "eth0", Addrs: []netip.Addr{scanAddr(n)}}
}

func scanVethClaim(n byte) liveness.Subject {
	return liveness.Subject{Addrs: []netip.Addr{scanAddr(n)}, Veth: true}
}

// bridged makes a namespace with address n on a port of br0.
func (h scanHost) bridged(name string, n byte) *lab.Netns {
	netns := h.NewNetns(name)
	h.Sh(fmt.Sprintf("ip link add v%[1]d master br0 type veth peer name eth0 netns %[2]s; ip -n %[2]s addr add %[3]s/24 dev eth0", n, name, scanAddr(n)))
	return netns
}

// unnumbered makes a namespace with address n that has no tie to the host.
func (h scanHost) unnumbered(name string, n byte) *lab.Netns {
	netns := h.NewNetns(name)
	netns.Sh(fmt.Sprintf("ip link add eth0 type bridge; ip addr add %s/24 dev eth0", scanAddr(n)))
	return netns
}

// hold keeps a namespace alive by a descriptor.
func (h scanHost) hold(path string) {
	file, err := os.Open(path)
	h.Must(err)
	h.T.Cleanup(func() { _ = file.Close() })
}

// sleep runs a shell script that ends in a sleep, and waits until it gets there.
func (h scanHost) sleep(script string) (stop func()) {
	cmd := h.Command("sh", "-ec", script+" sleep 600")
	stop = h.Start(cmd)
	h.Eventually(func() error {
		_, err := h.Try(fmt.Sprintf("grep -qx sleep /proc/%d/comm", cmd.Process.Pid))
		return err
	})
	return stop
}

func (h scanHost) scan(depth liveness.Depth) *liveness.Scan {
	return liveness.ScanNamespaces(h.T.Context(), depth)
}

// judges compares the verdicts at each of the three depths with want.
func (h scanHost) judges(what string, claim liveness.Subject, want string) {
	h.T.Helper()
	var got []string
	for _, depth := range scanDepths {
		got = append(got, h.scan(depth).Judge(claim).String())
	}
	equal(h.Host, what, strings.Join(got, " "), want)
}

func (h scanHost) judgeSubnet(depth liveness.Depth, recorded ...netip.Addr) liveness.Verdict {
	return h.scan(depth).JudgeSubnet(scanSubnet, func(addr netip.Addr) bool { return slices.Contains(recorded, addr) })
}

func (h scanHost) identify(netns *lab.Netns) data.Sandbox {
	open, err := sandbox.Open(netns.File)
	h.Must(err)
	defer open.Close()
	h.Must(open.Identify())
	return open.Sandbox
}

func TestScanFindsEveryKindOfHolder(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		h.bridged("veth", 2)
		h.unnumbered("named", 3)
		h.Sh("ln -s named /run/netns/alias; touch /run/netns/plain")
		docker, process := h.unnumbered("docker", 4), h.unnumbered("process", 5)
		descriptor, mount := h.unnumbered("descriptor", 6), h.unnumbered("mount", 7)
		h.Sh("mkdir -p /run/docker/netns; touch /run/docker/netns/1 '/run/a b'; mount --bind /run/netns/docker /run/docker/netns/1")
		h.sleep("exec nsenter --net=" + process.File)
		h.hold(descriptor.File)
		h.sleep(`exec unshare -m sh -ec 'mount --bind /run/netns/mount "/run/a b"; exec "$@"' -`)
		for _, netns := range []*lab.Netns{docker, process, descriptor, mount} {
			netns.Unmount()
		}

		h.Sh("mkfifo /run/netns/pipe")
		h.judges("a veth peer", scanClaim("c", 2), "alive alive alive")
		h.judges("in /run/netns", scanClaim("c", 3), "unknown alive alive")
		h.judges("in /run/docker/netns", scanClaim("c", 4), "unknown alive alive")
		h.judges("held by a process", scanClaim("c", 5), "unknown unknown alive")
		h.judges("held by a descriptor", scanClaim("c", 6), "unknown unknown alive")
		h.judges("held by another process's mount", scanClaim("c", 7), "unknown unknown alive")
		h.judges("nowhere", scanClaim("c", 8), "unknown unknown gone")
		h.judges("on no veth", scanVethClaim(8), "gone gone gone")
		h.Sh("rm /run/netns/pipe") // ip would wait for it

		scan := h.scan(liveness.Everything)
		equal(h.Host, "addresses", len(maps.Collect(scan.All())), 6)
		for addr, users := range scan.All() {
			equal(h.Host, "users of "+addr.String(), len(users), 1)
			equal(h.Host, addr.String()+" is a container's", users[0].Container, addr == scanAddr(2))
			netns, err := liveness.Open(t.Context(), users[0].Sandbox)
			h.Must(err)
			contains(h.Host, h.Sh("nsenter --net="+netns.Path+" ip addr"), addr.String()+"/24")
			netns.Close()
		}
		h.Must(scan.Err())
	})
}

func TestScanDoubts(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		stop := h.sleep("exec env CNI_COMMAND=ADD CNI_CONTAINERID=starting")
		h.sleep("exec env CNI_COMMAND=DEL CNI_CONTAINERID=stopping")
		h.judges("during its ADD", scanClaim("starting", 2), "unknown unknown unknown")
		h.judges("during its DEL", scanClaim("stopping", 2), "unknown unknown gone")
		stop()
		h.judges("after its ADD", scanClaim("starting", 2), "unknown unknown gone")

		vm := h.bridged("vm", 3)
		vm.Sh("ip addr flush dev eth0")
		anyLink := liveness.Subject{ContainerID: "vm"}
		h.judges("a wired namesake", scanClaim("vm", 3), "unknown unknown unknown")
		h.judges("a namesake with any link", anyLink, "unknown unknown unknown")
		h.judges("another interface", liveness.Subject{ContainerID: "vm", IfName: "eth1"}, "unknown unknown gone")
		h.judges("an ID that is a path", scanClaim("../netns/vm", 3), "unknown unknown gone")
		vm.Sh("ip link del eth0")
		h.judges("an unwired namesake", scanClaim("vm", 3), "unknown unknown gone")
		h.judges("a namesake with no link", anyLink, "unknown unknown gone")
	})
}

func TestScanJudgesSubnets(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		// Neither the host, nor its neighbour, nor the neighbour's container counts.
		neighbour := h.NewNetns("neighbour")
		h.NewNetns("nested")
		h.Sh("ip addr add 10.9.0.1/24 dev br0; ip link add uplink type veth peer name eth0 netns neighbour")
		neighbour.Sh(`ip addr add 10.9.0.50/24 dev eth0
			ip link add veth0 type veth peer name eth0 netns nested; ip -n nested addr add 10.9.0.51/24 dev eth0`)
		h.bridged("a", 2)
		for _, depth := range scanDepths {
			equal(h.Host, "with an unrecorded container", h.judgeSubnet(depth), liveness.Alive)
			equal(h.Host, "with a recorded container", h.judgeSubnet(depth, scanAddr(2)), liveness.Gone)
		}
		h.judges("a nested host's container", scanClaim("c", 51), "unknown unknown gone")
	})
}

func TestScanAssignsNoNSID(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		h.Connect() // the LAN has a veth to a namespace for which the host has no ID
		h.bridged("a", 2)
		other := h.unnumbered("other", 3)
		before := h.Sh("ip netns list-id")
		equal(h.Host, "subnet", h.judgeSubnet(liveness.Numbered, scanAddr(2)), liveness.Gone)
		for _, depth := range []liveness.Depth{liveness.Named, liveness.Everything} {
			users := maps.Collect(h.scan(depth).All())
			for _, n := range []byte{2, 3} {
				netns, err := liveness.Open(t.Context(), users[scanAddr(n)][0].Sandbox)
				h.Must(err)
				link, err := netns.Link("eth0")
				h.Must(err)
				equal(h.Host, "the link inside", *link, users[scanAddr(n)][0].Link)
				netns.Close()
			}
		}
		equal(h.Host, "IDs", h.Sh("ip netns list-id"), before)

		identified := h.identify(other)
		contains(h.Host, h.Sh("ip netns list-id"), fmt.Sprintf("nsid %d ", identified.NSID))
		equal(h.Host, "a second identification", h.identify(other), identified)
	})
}

func TestScanOfRecordedLinks(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		netns := h.NewNetns("a")
		s := h.identify(netns)
		netns.Sh("ip link add eth0 index 7 type bridge; ip link add eth1 index 8 type bridge; ip link del eth1")
		kept, deleted, unmade := data.LinkID{Index: 7}, data.LinkID{Index: 8}, data.LinkID{Name: "eth2"}
		stop := h.sleep("exec nsenter --net=" + netns.File)
		netns.Unmount()
		equal(h.Host, "one link left", liveness.OfLinks(s, []data.LinkID{deleted, kept}), liveness.Alive)
		equal(h.Host, "no link left", liveness.OfLinks(s, []data.LinkID{deleted, unmade}), liveness.Gone)
		equal(h.Host, "no link made", liveness.OfLinks(s, []data.LinkID{unmade}), liveness.Alive)

		// The path that Open gives outlasts the process that led to the namespace.
		open, err := liveness.Open(t.Context(), s)
		h.Must(err)
		stop()
		contains(h.Host, h.Sh("nsenter --net="+open.Path+" ip link"), "eth0")
		open.Close()
		h.Eventually(func() error {
			if verdict := liveness.OfLinks(s, nil); verdict != liveness.Gone {
				return fmt.Errorf("the namespace is %v", verdict)
			}
			return nil
		})
		if _, err := liveness.Open(t.Context(), s); err == nil {
			t.Error("a dead namespace was opened")
		}
	})
}

// A namespace loses its ID before its links. In between, its veth looks like one that
// has both ends on the host, which a policy refuses and which keeps a bridge from removal.
func TestPortOfADyingNamespaceIsNotForeign(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		scope := spec.Realm{Bridges: []string{"br0"}, Subnets: []netip.Prefix{scanSubnet}}
		for n := byte(2); n < 12; n++ {
			h.bridged(fmt.Sprint("dying", n), n).Unmount()
			for deadline := time.Now().Add(time.Minute); ; {
				_, err := feature.ContainersOn(scope, func(data.NSID) bool { return false })
				port, lookErr := rtnl.Host.LinkNamed(fmt.Sprint("v", n))
				if h.Must(errors.Join(err, lookErr)); port == nil {
					break
				} else if time.Now().After(deadline) {
					t.Fatal("the namespace is still alive")
				}
			}
		}
	})
}

// crowd adds namespaces with the lowest free IDs, which the kernel lists first.
func (h scanHost) crowd(count int) {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // the thread ends with the goroutine
		var err error
		for i := 0; i < count && err == nil; i++ {
			var fd int
			if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
				fd, err = unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
			}
			if err == nil {
				err = rtnl.SetNSID(fd, data.NoNSID)
			}
		}
		done <- err
	}()
	h.Must(<-done)
}

func TestScanWithMoreNSIDsThanOneDumpHolds(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		// This also opens rtnl's socket, while every thread is still on the host.
		h.identify(h.unnumbered("pathOnly", 2))
		h.identify(h.NewNetns("idOnly"))
		h.Sh("ip link add v3 master br0 type veth peer name eth0 netns idOnly; ip -n idOnly addr add 10.9.0.3/24 dev eth0")
		h.identify(h.NewNetns("macvlan"))
		h.Sh("ip link add eth0 link br0 netns macvlan type macvlan; ip -n macvlan addr add 10.9.0.4/24 dev eth0")

		total := 3
		for _, more := range []int{50, 81, 1, 1065} { // a small buffer holds 134 IDs, a large one 1,158
			h.crowd(more)
			total += more
			ids, complete, err := rtnl.NSIDs()
			h.Must(err)
			if (complete && len(ids) != total) || (!complete && total < 60) {
				t.Errorf("%d of %d IDs were listed, and complete is %v", len(ids), total, complete)
			}
		}
		equal(h.Host, "a veth peer", h.scan(liveness.Numbered).Judge(scanVethClaim(3)), liveness.Alive)
		h.judges("on no veth", scanVethClaim(9), "gone gone gone")
		equal(h.Host, "no veth", h.scan(liveness.Everything).Judge(scanClaim("c", 2)), liveness.Alive)
		equal(h.Host, "nowhere", h.scan(liveness.Everything).Judge(scanClaim("c", 9)), liveness.Gone)
		if verdict := h.judgeSubnet(liveness.Numbered, scanAddr(3)); verdict == liveness.Gone {
			t.Error("a macvlan container beyond the end of the dump is taken for gone")
		}
		equal(h.Host, "all recorded", h.judgeSubnet(liveness.Everything, scanAddr(3), scanAddr(4)), liveness.Gone)
	})
}

func TestScanWithoutTheHostsProc(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		h.bridged("a", 2)
		for name, script := range map[string]string{
			"empty":                   "mount -t tmpfs tmpfs /proc",
			"another PID namespace's": "unshare -pf mount -t proc proc /proc",
		} {
			h.Sh(script)
			scan := h.scan(liveness.Everything)
			equal(h.Host, name+": failed", scan.Err() != nil, true)
			equal(h.Host, name+": an unused address", scan.Judge(scanClaim("c", 3)), liveness.Unknown)
			equal(h.Host, name+": a veth peer", scan.Judge(scanClaim("c", 2)), liveness.Alive)
			equal(h.Host, name+": by netlink alone", h.scan(liveness.Numbered).Judge(scanVethClaim(3)), liveness.Gone)
			h.Must(unix.Unmount("/proc", unix.MNT_DETACH))
		}
		h.judges("with /proc back", scanClaim("c", 3), "unknown unknown gone")
	})
}

func TestScanBesideADeadMount(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		// mountDead mounts a FUSE file system that nobody serves.
		mountDead := func(dir string) {
			fuse, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
			h.Need("FUSE", err)
			h.Must(os.MkdirAll(dir, 0o755))
			h.Need("FUSE", unix.Mount("dead", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fuse)))
		}
		hidden := h.unnumbered("hidden", 2)
		h.Sh("mkdir /run/covered; touch /run/covered/ns; mount --bind /run/netns/hidden /run/covered/ns")
		mountDead("/run/netns/dead")
		mountDead("/run/detached")
		_, err := unix.Open("/run/detached", unix.O_PATH|unix.O_CLOEXEC, 0)
		h.Must(errors.Join(err, unix.Unmount("/run/detached", unix.MNT_DETACH)))
		mountDead("/run/covered")
		h.judges("beside dead mounts", scanClaim("c", 3), "unknown unknown gone")

		hidden.Unmount()
		scan := h.scan(liveness.Everything)
		equal(h.Host, "only behind a dead mount", scan.Judge(scanClaim("c", 2)), liveness.Unknown)
		contains(h.Host, fmt.Sprint(scan.Err()), "/run/covered/ns", "fuse")

		// Where a symlink leads shows only by following it.
		h.Sh("ln -s /run/covered/ns /run/netns/link")
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		scan = liveness.ScanNamespaces(ctx, liveness.Named)
		equal(h.Host, "the scan timed out", errors.Is(scan.Err(), context.DeadlineExceeded), true)
		equal(h.Host, "after a timeout", scan.Judge(scanVethClaim(3)), liveness.Unknown)
	})
}

func TestScanWhileProcessesComeAndGo(t *testing.T) {
	onScanHost(t, func(h scanHost) {
		h.Start(h.Command("sh", "-c", "for i in $(seq 5000); do unshare -m true & env true; wait; done"))
		for range 300 {
			h.Must(h.scan(liveness.Everything).Err())
		}
	})
}
