package bench

import (
	"flag"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/test/lab"
)

const (
	// ownQueries and forwardedQueries are dnsperf's input.
	ownQueries, forwardedQueries = "/run/lab/services.queries", "/run/lab/forwarded.queries"
	hostsFile                    = "/run/lab/hosts"
	// farResolver answers for example.com in the place of the host's resolver.
	farResolver = "127.0.0.53"
)

type nameserver struct{ title, addr string }

var (
	ourResolver = nameserver{"The agent", "172.26.80.1"}
	dnsmasq     = nameserver{"dnsmasq", "10.53.0.1"}
	coreDNS     = nameserver{"CoreDNS", "10.53.0.2"}
)

// TestResolverCost is a part of `make bench-services`. Without -bench-run it is a test of the harness.
//
// dnsperf runs on the host, since a container's rate is limited. The servers take turns, so that a machine whose
// speed drifts treats all alike. None has a cache.
func TestResolverCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	if !lab.Isolate(t) {
		return
	}
	names, rounds, length := 10_000, 7, time.Second
	if !p.timed {
		names, rounds, length = 10, 1, 50*time.Millisecond
	}
	h := lab.NewHost(t, lab.NFTables)
	servers := []nameserver{ourResolver, dnsmasq, coreDNS}
	processes := startNameservers(h, names, servers)

	lines := [][]string{{"", ourResolver.title, dnsmasq.title, coreDNS.title, "To dnsmasq", "To CoreDNS"}}
	addRow := func(title string, samples map[nameserver][]float64) {
		ours, first, second := median(samples[ourResolver]), median(samples[dnsmasq]), median(samples[coreDNS])
		lines = append(lines, []string{
			title, rounded(ours), rounded(first), rounded(second), fmt.Sprintf("%.2f", ours/first), fmt.Sprintf("%.2f", ours/second),
		})
	}
	for _, load := range [][2]string{{"Names of " + grouped(names) + " services", ownQueries}, {"Forwarded names", forwardedQueries}} {
		rates, costs := map[nameserver][]float64{}, map[nameserver][]float64{}
		for range rounds {
			for _, server := range servers {
				before := processes[server].processorSeconds()
				answers, seconds := runDnsperf(h, server, load[1], length)
				rates[server] = append(rates[server], answers/seconds)
				costs[server] = append(costs[server], 1e6*(processes[server].processorSeconds()-before)/answers)
			}
		}
		addRow(load[0]+" (per second)", rates)
		addRow("Processor time for each (µs)", costs)
	}
	if p.timed {
		fmt.Printf("\n%s\n", table(lines))
	}
}

// startNameservers returns once each of them has that many names, and forwards all others.
func startNameservers(h *lab.Host, names int, servers []nameserver) map[nameserver]processOf {
	h.WriteResolvConf("nameserver " + farResolver + "\n")
	last := writeNames(h, names)
	h.Sh("ip addr add " + dnsmasq.addr + " dev lo; ip addr add " + coreDNS.addr + " dev lo")
	start := func(argv ...string) processOf {
		cmd := h.Command(argv...)
		h.Start(cmd)
		return processOf{h, cmd.Process.Pid}
	}
	startDnsmasq := func(flags ...string) processOf {
		usual := []string{"dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces", "--cache-size=0"}
		return start(append(usual, flags...)...)
	}
	startDnsmasq("--listen-address="+farResolver, "--address=/example.com/"+lab.FarV4)
	processes := map[nameserver]processOf{}
	processes[dnsmasq] = startDnsmasq("--listen-address="+dnsmasq.addr, "--addn-hosts="+hostsFile, "--server="+farResolver)
	h.Write("/run/lab/Corefile", fmt.Sprintf("service.nomad {\nbind %s\nhosts %s\n}\n. {\nbind %[1]s\nforward . %[3]s\n}\n",
		coreDNS.addr, hostsFile, farResolver), 0o644)
	processes[coreDNS] = start(filepath.Join(lab.Root(), "build", "coredns", "bin", "coredns"), "-conf", "/run/lab/Corefile")

	n := h.Network("bench", `"subnets": ["172.26.80.0/20"], "builtin": true, "services": {}`)
	processes[ourResolver] = processOf{h, h.StartAgent().Pid}
	n.Add(h.Container("client"))
	for _, server := range servers {
		for _, name := range []string{last, "www.example.com"} {
			h.Eventually(func() error {
				reply, err := h.Query(lab.UDP, server.addr, name, dns.TypeA)
				if err == nil && len(reply.Answer) == 0 {
					err = fmt.Errorf("%s has no address for %s", server.title, name)
				}
				return err
			})
		}
	}
	return processes
}

// writeNames stores services with three instances each, and writes the same names for the other servers and for dnsperf.
func writeNames(h *lab.Host, count int) (last string) {
	var hosts, own, forwarded strings.Builder
	put := services.PutShards{Head: services.Head{Revision: 1, Complete: true}, Shards: map[services.Shard][]catalog.Service{}}
	addr := netip.MustParseAddr("172.26.128.0")
	for i := range count {
		addr = addr.Next()
		s := catalog.Service{Name: catalog.Name{Namespace: "prod", Service: fmt.Sprint("service-", i)}, Addrs: []netip.Addr{addr}}
		for port := range uint16(3) {
			at := netip.AddrPortFrom(netip.MustParseAddr(lab.FarV4), 20000+port)
			s.Instances = append(s.Instances, catalog.Instance{At: at, State: catalog.Ready})
		}
		shard := services.ShardOf(s.Name)
		put.Shards[shard] = append(put.Shards[shard], s)
		last = s.String() + ".service.nomad"
		fmt.Fprintln(&hosts, addr, last)
		fmt.Fprintln(&own, last, "A")
		fmt.Fprintf(&forwarded, "host-%d.example.com A\n", i)
	}
	store := &reconcile.Host{Store: ledger.Store{Dir: lab.StateDir}}
	h.Must(services.Feature{}.Store(store, reconcile.Change{Edits: []reconcile.Edit{put}}))
	h.Write(hostsFile, hosts.String(), 0o644)
	h.Write(ownQueries, own.String(), 0o644)
	h.Write(forwardedQueries, forwarded.String(), 0o644)
	return last
}

var successesInDnsperf = regexp.MustCompile(`(?s)Response codes: +NOERROR (\d+) .*Run time \(s\): +([0-9.]+)`)

// runDnsperf keeps 100 queries outstanding, and returns how many a server has answered with success, in what time.
func runDnsperf(h *lab.Host, server nameserver, queries string, length time.Duration) (answers, seconds float64) {
	out := h.Sh(fmt.Sprintf("dnsperf -s %s -d %s -l %g -q 100 -t 1", server.addr, queries, length.Seconds()))
	found := successesInDnsperf.FindStringSubmatch(out)
	if found == nil {
		h.T.Fatalf("%s has answered nothing:\n%s", server.title, out)
	}
	answers, _ = strconv.ParseFloat(found[1], 64)
	seconds, _ = strconv.ParseFloat(found[2], 64)
	return answers, seconds
}
