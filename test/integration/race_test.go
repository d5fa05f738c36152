package integration

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// reboot removes what a reboot would: rules, bridges and records, but no lease.
func reboot(h *lab.Host) {
	flush(h)
	h.Sh(`for link in $(ip -o link | sed -En 's/^[0-9]+: ((nomad-cni|br|appbr|nbh-)[^:@]*).*/\1/p'); do ip link del $link; done
		sysctl -w net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0
		rm -rf ` + lab.StateDir + ` /var/lib/cni/results`)
}

// dieTogether lets the kernel destroy the containers' namespaces in one batch.
func dieTogether(h *lab.Host, containers []*lab.Container) {
	together(h, len(containers), func(i int) error { containers[i].Die(); return nil })
}

// flush removes every rule and chain, as a firewall's restart may.
func flush(h *lab.Host) {
	if h.Firewall == lab.IPTablesLegacy {
		h.Sh(`for c in iptables ip6tables; do for t in filter nat mangle; do $c -w -t $t -F; $c -w -t $t -X; done; done`)
	}
	h.Sh("nft flush ruleset")
}

func noDuplicateRules(h *lab.Host) {
	h.T.Helper()
	for _, save := range []string{"iptables-save", "ip6tables-save"} {
		seen := map[string]bool{}
		for line := range strings.Lines(h.Sh(save)) {
			if strings.HasPrefix(line, "*") {
				clear(seen)
			}
			if strings.HasPrefix(line, "-A") && seen[line] {
				h.T.Errorf("%s shows twice: %s", save, line)
			}
			seen[line] = true
		}
	}
}

func distinct(h *lab.Host, containers []*lab.Container) {
	h.T.Helper()
	owners := map[string]string{}
	for _, c := range containers {
		for _, ip := range c.Result.IPs {
			if other, taken := owners[ip.Address.IP.String()]; taken {
				h.T.Errorf("%s and %s both have %s", other, c.ID, ip.Address.IP)
			}
			owners[ip.Address.IP.String()] = c.ID
		}
	}
}

func TestParallelAddsOnAnEmptyHost(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		containers := make([]*lab.Container, 32)
		for i := range containers {
			containers[i] = h.Container(fmt.Sprint("c", i), 8000+i)
		}
		// The race for the bridge and the shared chains is among the first few calls,
		// so one round is enough to have a long queue for the lock.
		for _, round := range []struct {
			subnets  string
			parallel int
		}{{dualStack, 8}, {`"subnets": ["10.1.0.0/24"]`, len(containers)}} {
			n, parallel := h.Network("apps", round.subnets), round.parallel
			together(h, parallel, func(i int) error { return n.TryAdd(containers[i]) })
			if h.T.Failed() {
				return
			}
			distinct(h, containers[:parallel])
			noDuplicateRules(h)
			together(h, parallel, func(i int) error { return h.Reach(localhost, 8000+i, containers[i].Name) })
			together(h, parallel, func(i int) error { return n.TryDel(containers[i]) })
			lacks(h, strings.Join(h.Snapshot(), "\n"), "CNI-DN-", "veth", "/cni/", "attachments/", "pending/", "locks/", " . 80")
			reboot(h)
		}
	})
}

func TestParallelAddsBesideStockChains(t *testing.T) {
	const parallel = 8
	lab.Each(t, func(h *lab.Host) {
		ours, stock := h.Network("apps"), h.Conflist(shape(h, "nomad-bridge-copy"))
		for round := range 2 {
			containers := make([]*lab.Container, parallel)
			for i := range containers {
				containers[i] = h.Container(fmt.Sprint("c", round, "-", i), 8000+i)
			}
			together(h, parallel, func(i int) error {
				if i%2 == 1 {
					_ = stock.TryAdd(containers[i]) // it may lose a race; we may not
					return nil
				}
				return ours.TryAdd(containers[i])
			})
			for i := 0; i < parallel; i += 2 {
				answers(h, 8000+i, containers[i])
			}
			dieTogether(h, containers)
			reboot(h)
		}
	})
}

// The nft variant answers a lost race for a chain with status 4, which stock
// plugins take for a failure.
func TestLostRaceForAChain(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy}, func(h *lab.Host) {
		h.Must(os.Remove("/run/lab/bin/iptables"))
		h.Write("/run/lab/bin/iptables", "#!/bin/sh\n"+string(h.Firewall)+` "$@" || exit
			case " $* " in *" -N "*) [ -n "${CNI_CHAIN_TAG-}" ] || exit 4; esac`, 0o755)
		answers(h, 8080, h.Network("apps").Add(h.Container("web", 8080)))
		noDuplicateRules(h)
	})
}

func TestSharedChainsEqualStock(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy}, func(h *lab.Host) {
		const show = `(iptables-save; ip6tables-save) | grep -E 'CNI-HOSTPORT|CNI-DN-|CNI firewall' | grep -v -- '-d ::1/128' | sort`
		c := h.Container("web", 8080)
		c.Mappings = append(lab.Ports(lab.HostV4, 8082), c.Mappings...)
		stock := h.Conflist(shape(h, "dual-stack"))
		stock.Add(c)
		rules := func() lab.Snapshot { return strings.Split(h.Sh(show), "\n") }
		want := rules()
		stock.Del(c)
		reboot(h)
		h.Sh("rm -r /run/cni; ip link del dualbr0")

		ours := h.Wrap(shape(h, "dual-stack"))
		ours.Add(c)
		h.Must(want.Diff(rules()))
		flush(h)
		ours.Check(c)
		h.Must(want.Diff(rules())) // now as the reconciler writes them
	})
}

// A transaction changes the ledger first, so until it ends the kernel differs.
func TestTransactionUnderWayIsNoDrift(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.Network("apps").Add(h.Container("web", 8080))
		release, verdict := h.HoldLock(lab.HostLock), make(chan error)
		h.Sysctl("net/ipv4/ip_forward", "0")
		contains(h, operate(h, "repair", "--dry-run"), "ip_forward") // one that hangs hides nothing
		go func() { verdict <- inOrder(h) }()
		h.AwaitLockWaiter()
		h.Sysctl("net/ipv4/ip_forward", "1")
		release()
		h.Must(<-verdict)
	})
}

func TestChecksShareARepair(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", `"builtin": true`, lab.DebugKeys)
		var containers []*lab.Container
		for i := range 6 {
			containers = append(containers, n.Add(h.Container(fmt.Sprint("c", i), 8080+i)))
		}
		logged := h.TransactionsOf(func() {
			release := h.HoldLock(lab.HostLock)
			var checks sync.WaitGroup
			for _, c := range containers {
				checks.Go(func() { n.Check(c) })
			}
			h.AwaitLockWaiters(len(containers))
			release()
			checks.Wait()
		})
		// The first repair began before the others had asked.
		if logged.Full < 1 || logged.Full > 2 {
			t.Errorf("the CHECKs took %d comparisons, want one or two", logged.Full)
		}

		// A repair that began before a CHECK is of no use to it.
		h.Sh("nft flush ruleset")
		n.Check(containers[0])
		h.LAN.Reaches(lab.HostV4, 8081, "c1")
	})
}

func TestLockTimeout(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", `"lockTimeout": "200ms"`)
		clean := h.Baseline(n)
		running, c := n.Add(h.Container("running", 8081)), h.Container("web", 8080)
		before := h.Snapshot()
		release := h.HoldLock(lab.HostLock)
		h.Refused(n.TryAdd(c), codeRetry, "host lock", "lockTimeout")
		h.Unchanged(before)
		n.Check(running) // failing would cost it its network
		h.Refused(n.TryDel(running), codeRetry, "host lock")
		release()

		// Nomad does not repeat a DEL, so the next call of any kind finishes it.
		n.Del(n.Add(c))
		h.Unchanged(clean)
	})
}

func TestSlowDelegateStallsNobodyAndItsDeathFreesTheLocks(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		clean := h.Baseline(n)
		h.Shadow("bridge", `if [ "$CNI_CONTAINERID$CNI_COMMAND" = slowADD ] && mkdir /run/lab/once; then
			setsid sleep 600 & echo $! >/run/lab/orphan; wait; fi; real`)
		slow := h.Container("slow", 8080)
		cmd := n.Call("ADD", slow).Cmd()
		kill := h.Start(cmd)
		orphan := awaitPID(h, "/run/lab/orphan")

		quick := n.Add(h.Container("quick", 8081))
		answers(h, 8081, quick)
		kill()
		answers(h, 8080, n.Add(slow))
		ended(h, orphan)
		n.Del(slow, quick)
		h.Unchanged(clean)
	})
}

func awaitPID(h *lab.Host, file string) (pid string) {
	h.T.Helper()
	h.Eventually(func() error {
		out, err := h.Try("grep . " + file)
		pid = strings.TrimSpace(out)
		return err
	})
	return pid
}

func ended(h *lab.Host, pid string) {
	h.T.Helper()
	if stat, err := os.ReadFile("/proc/" + pid + "/stat"); err == nil && !strings.Contains(string(stat), ") Z ") {
		h.T.Errorf("process %s still runs: %s", pid, stat)
	}
}
