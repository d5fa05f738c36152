package nomad

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// flush is a firewall reload that knows nothing of containers.
const flush = "nft flush ruleset; iptables -P FORWARD DROP"

func TestFlushRestartAndReboot(t *testing.T) {
	inBothModes(t, []lab.Firewall{lab.IPTablesNFT, lab.NFTables}, func(n *node, m mode) {
		n.start()
		web := n.run(n.job("web", m))[0]
		n.advertises(web, "eth0", n.answers(web, n.LAN, n.Far))
		// A system job's static and dynamic ports both answer (nomad#8934).
		system := n.run(n.job("system", m))[0]
		equal(n, "the static port", n.answers(system, n.LAN, n.Far)["NOMAD_ADDR_fixed"], lab.HostV4+":9100")
		equal(n, "the service in the default address mode", n.service("system", system), lab.HostV4+":9100")
		allocs := []*api.Allocation{web, system}
		n.serves(allocs...)
		equal(n, "ports are mapped by iptables", strings.Contains(n.Rules(), "CNI-DN-"), n.Firewall != lab.NFTables)

		tasks := n.tasks(allocs...)
		n.Sh(flush)
		if _, err := fetch(n.LAN, hostAddress(web, "http"), web); err == nil {
			n.T.Fatal("the flush broke nothing")
		}
		n.client.Stop()
		n.resume(allocs...)
		if !n.sendsCheck() {
			n.operate("repair")
		}
		equal(n, "the tasks' processes", n.tasks(allocs...), tasks)
		for _, alloc := range allocs {
			equal(n, "the address after a restart", n.current(alloc).NetworkStatus.Address, alloc.NetworkStatus.Address)
			n.answers(alloc, n.LAN)
		}

		// The next ADD mends a flush too, under any release.
		n.Sh(flush)
		allocs = append(allocs, n.run(renamed(n.job("web", m), "later"))...)
		for _, alloc := range allocs {
			n.answers(alloc, n.LAN)
		}

		n.reboot(allocs...)
		for _, alloc := range allocs {
			n.ownPage(alloc)
			// Newer releases keep the leases of bridge mode in /run.
			if m == apps {
				equal(n, "the address after a reboot", n.addressOn(alloc, "eth0"), alloc.NetworkStatus.Address)
			}
			// The server learns the new address a moment after the task starts.
			agent.Wait(n.Host, func() error {
				if alloc = n.current(alloc); alloc.NetworkStatus.Address != n.addressOn(alloc, "eth0") {
					return fmt.Errorf("%s is advertised at %s, which it does not have", alloc.ID, alloc.NetworkStatus.Address)
				}
				return nil
			})
			n.seen = append(n.seen, alloc)
			n.serves(alloc)
			n.answers(alloc, n.LAN)
		}
		n.clean()
	})
}

// current returns what the server now says of the job's only allocation, which
// must still be this one.
func (n *node) current(alloc *api.Allocation) *api.Allocation {
	n.T.Helper()
	now := n.server.Running(alloc.JobID, 1)[0]
	equal(n, "the allocation of "+alloc.JobID, now.ID, alloc.ID)
	return now
}

// tasks identifies the allocations' network namespaces and what listens in them.
func (n *node) tasks(allocs ...*api.Allocation) (identity string) {
	n.T.Helper()
	for _, alloc := range allocs {
		identity += n.Sh("stat -c %i /run/netns/" + alloc.ID + "; ip netns exec " + alloc.ID + " ss -Htlne | grep -o 'ino:[0-9]*'")
	}
	return identity
}

// reboot ends the client and its tasks with no DEL, discards what the kernel and
// /run hold of their networks, and starts the client. Leases in /var/lib stay.
func (n *node) reboot(allocs ...*api.Allocation) {
	n.T.Helper()
	n.client.Kill()
	// The sandbox has its own PID namespace, so these are the client's executors.
	for _, pid := range lab.Descendants(os.Getpid()) {
		command, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cmdline")
		if argv := strings.Split(string(command), "\x00"); len(argv) > 1 && slices.Contains([]string{"executor", "logmon"}, argv[1]) {
			for _, member := range lab.Descendants(pid) {
				_ = syscall.Kill(member, syscall.SIGKILL) // it may have ended
			}
		}
	}
	n.Sh(flush + `
		for file in /run/netns/*-*-*-*-*; do [ ! -e "$file" ] || { umount -l "$file" || :; rm "$file"; }; done
		for link in $(ip -br link | awk -F '[@ ]' '/^(veth|nomad)/ {print $1}'); do ip link del "$link" || :; done
		rm -rf /run/cni ` + lab.StateDir)
	n.Sysctl("net/ipv4/ip_forward", "0")
	agent.AwaitGone(n.Host, `^link (veth|nomad)`)
	n.resume(allocs...)
}
