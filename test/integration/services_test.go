package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/feature/services/listing"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/test/lab"
)

// These tests have no Nomad. Their agent finds the services on disk, as it does while the servers are down.
// test/mesh has those that follow a real server.

const (
	servicesKey = `"services": {"upstreams": ["127.0.0.1:5353"]}`
	// anyPort is one on which nothing listens.
	anyPort = 4711
)

// servedHost is a host with an agent, and the services that it has in force.
type servedHost struct {
	*lab.Host
	agent *lab.Agent
	list  listing.List
}

func startServedHost(h *lab.Host) *servedHost { return &servedHost{Host: h, agent: h.StartAgent()} }

// serviceAt returns one of the namespace "prod", with ready instances at these addresses.
func serviceAt(name string, instances ...string) catalog.Service {
	s := catalog.Service{Name: catalog.Name{Namespace: "prod", Service: name}}
	for _, at := range instances {
		i := catalog.Instance{At: netip.MustParseAddrPort(at), Node: "node", State: catalog.Ready}
		i.Job.Namespace, i.Job.ID, i.Job.Alloc = "prod", name, "alloc-"+name
		s.Instances = append(s.Instances, i)
	}
	return s
}

func withPort(addr string, port int) string {
	return netip.AddrPortFrom(netip.MustParseAddr(addr), uint16(port)).String()
}

// restartWith stops the agent, stores the services, and starts an agent. The service "ready" is added, since its
// address shows when all are in force.
func (h *servedHost) restartWith(all ...catalog.Service) {
	h.T.Helper()
	h.agent.Terminate()
	put := services.PutShards{Head: services.Head{Revision: 1, Complete: true}, Shards: map[services.Shard][]catalog.Service{}}
	for _, s := range append(all, serviceAt("ready", withPort(lab.FarV4, lab.Port))) {
		shard := services.ShardOf(s.Name)
		put.Shards[shard] = append(put.Shards[shard], s)
	}
	host := &reconcile.Host{Store: ledger.Store{Dir: lab.StateDir}}
	h.Must(services.Feature{}.Store(host, reconcile.Change{Edits: []reconcile.Edit{services.DeleteServices{}}}))
	h.Must(services.Feature{}.Store(host, reconcile.Change{Edits: []reconcile.Edit{put}}))
	h.agent = h.StartAgent()
	h.Eventually(func() error {
		h.Must(json.Unmarshal([]byte(operate(h.Host, "services", "--json")), &h.list))
		if len(h.list.Select("ready").Services[0].Addrs) == 0 {
			return errors.New("the services have no addresses")
		}
		_, err := h.Glance(lab.UDP, h.addr("ready"), anyPort)
		return err
	})
	h.Must(json.Unmarshal([]byte(operate(h.Host, "services", "--json")), &h.list))
}

// addr returns a service's first address.
func (h *servedHost) addr(name string) string {
	return h.list.Select(name).Services[0].Addrs[0].String()
}

// sees fails the test unless a service's server answers on both protocols, and sees that client.
func (h *servedHost) sees(from *lab.Netns, name, server, client string) {
	h.T.Helper()
	for _, protocol := range []lab.Protocol{lab.UDP, lab.TCP} {
		answer, err := from.Ask(protocol, h.addr(name), anyPort)
		if err != nil || answer.Server != server || answer.Client.String() != client {
			h.T.Errorf("%s from %s to %s: %q saw %s, want %q to see %s: %v", protocol, from.Name, name, answer.Server, answer.Client, server, client, err)
		}
	}
}

func (h *servedHost) refuses(from *lab.Netns, addr string) {
	h.T.Helper()
	for _, protocol := range []lab.Protocol{lab.UDP, lab.TCP} {
		_, err := from.Ask(protocol, addr, anyPort)
		// The host's own datagram fails as it is sent.
		if !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.EPERM) {
			h.T.Errorf("%s from %s to %s: got %v, want it refused", protocol, from.Name, addr, err)
		}
	}
}

const dualStackPTP = `{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
	"ranges": [[{"subnet": "172.26.80.0/20"}], [{"subnet": "fd00:80::/64"}]]}}`

func TestServiceAddressesLeadToInstances(t *testing.T) {
	lab.Parallel(t)
	for name, c := range map[string]struct {
		firewall lab.Firewall
		keys     []string
	}{
		"delegates": {lab.IPTablesLegacy, []string{dualStack}},
		"builtin":   {lab.NFTables, []string{dualStack, `"builtin": true`, `"ingress": "published"`}},
		"routed":    {lab.NFTables, []string{dualStack, `"builtin": true`, `"routed": true`}},
		"ptp":       {lab.IPTablesNFT, []string{delegates(dualStackPTP, portmap)}},
	} {
		t.Run(name, func(t *testing.T) {
			if lab.Isolate(t) {
				checkServiceAddresses(lab.NewHost(t, c.firewall), c.keys)
			}
		})
	}
}

func checkServiceAddresses(host *lab.Host, keys []string) {
	const gateway, gateway6, hostModePort = "172.26.80.1", "fd00:80::1", 9000
	host.Connect()
	host.Serve(hostModePort)
	host.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
	n := host.Network("apps", append(keys, servicesKey)...)
	h := startServedHost(host)
	client, api := n.Add(h.Container("client")), n.Add(h.Container("api", 8080))
	gone := serviceAt("gone")
	gone.Addrs = []netip.Addr{netip.MustParseAddr("172.26.128.9"), netip.MustParseAddr("fd6e:6f6d:6164:5300::9")}
	h.restartWith(gone,
		serviceAt("mapped", withPort(lab.HostV4, 8080)), serviceAt("mapped6", withPort(lab.HostV6, 8080)),
		serviceAt("alloc", withPort(api.IP(), lab.Port)), serviceAt("alloc6", withPort(api.IP6(), lab.Port)),
		serviceAt("host", withPort(lab.HostV4, hostModePort)), serviceAt("host6", withPort(lab.HostV6, hostModePort)),
		serviceAt("far", withPort(lab.FarV4, lab.Port)), serviceAt("far6", withPort(lab.FarV6, lab.Port)),
		serviceAt("pair", withPort(lab.FarV4, 1), withPort(lab.FarV4, 2), withPort(lab.FarV6, 1), withPort(lab.FarV6, 2)),
		serviceAt("loopback", withPort(localhost, hostModePort)), serviceAt("portless", withPort(lab.FarV4, 0)))

	check := func() {
		h.T.Helper()
		for _, name := range []string{"mapped", "alloc"} {
			h.sees(client.Netns, name, "api", client.IP())
			h.sees(client.Netns, name+"6", "api", client.IP6())
			h.sees(api.Netns, name, "api", gateway)
			h.sees(api.Netns, name+"6", "api", gateway6)
			h.sees(h.Netns, name, "api", gateway)
			h.sees(h.Netns, name+"6", "api", gateway6)
		}
		h.sees(client.Netns, "host", h.Name, client.IP())
		h.sees(client.Netns, "host6", h.Name, client.IP6())
		for _, from := range []*lab.Netns{client.Netns, h.Netns} {
			from.Reaches(h.addr("host"), anyPort, h.Name)
			from.Reaches(h.addr("host6"), anyPort, h.Name)
			h.sees(from, "far", "far", lab.HostV4)
			h.sees(from, "far6", "far", lab.HostV6)
		}
		if h.T.Failed() {
			h.T.Fatal(h.Rules())
		}
	}
	check()
	h.refuses(client.Netns, gone.Addrs[1].String())
	h.refuses(h.Netns, gone.Addrs[1].String())
	for _, name := range []string{"gone", "loopback", "portless"} {
		h.refuses(client.Netns, h.addr(name))
		h.refuses(h.Netns, h.addr(name))
	}
	h.LAN.Sh("ip route add 172.26.128.0/18 via " + lab.HostV4 + "; ip route add fd6e:6f6d:6164:5300::/64 via " + lab.HostV6)
	(&paths{h: host}).closed(h.LAN, h.addr("mapped"), anyPort).closed(h.LAN, h.addr("host6"), anyPort).try()

	// The addresses need no agent, and a saved ruleset can be loaded.
	h.agent.Kill()
	h.Sh("nft list table inet nomad_cni_services >/run/lab/saved; nft delete table inet nomad_cni_services; nft -f /run/lab/saved")
	h.Must(inOrder(host))
	check()

	// With neither rules nor an agent, the addresses lead nowhere, and not to the router.
	flush(host)
	h.LAN.Sh(fmt.Sprintf("ip addr add %s/32 dev lo", h.addr("far")))
	(&paths{h: host}).closed(h.Netns, h.addr("far"), lab.Port).try()
	h.Sh("ip link del " + services.SinkName)
	n.Check(api)
	check()
}

// A service must open nothing that a direct connection would find closed.
func TestServicesKeepTheLimitsOfInstances(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(host *lab.Host) {
		host.Connect()
		host.WritePolicy(`{"version": 1, "rules": [{"name": "database", "select": {"namespace": "prod", "job": "db"},
			"ingress": [{"from": [{"namespace": "prod", "job": "api"}], "ports": ["80/tcp", "80/udp"]}]}]}`)
		apps := host.Network("apps", servicesKey, lab.PolicyKey, `"builtin": true`)
		private := host.Network("private", `"builtin": true`, `"bridge": "private0"`, `"subnets": ["10.9.0.0/24"]`)
		h := startServedHost(host)
		db := apps.Add(h.Container("db", 8080).As("prod/db"))
		api, web := apps.Add(h.Container("api").As("prod/api")), apps.Add(h.Container("web").As("prod/web"))
		other := private.Add(h.Container("other", 8081))
		other.Serve(81)
		stockNetwork(host, "stock", bridge("stock0", "10.7.0.0/24"), portmap).Add(h.Container("stock", 8082))
		h.restartWith(serviceAt("db", withPort(lab.HostV4, 8080)), serviceAt("portless", withPort(lab.FarV4, 0)),
			serviceAt("mapped", withPort(lab.HostV4, 8081)), serviceAt("unmapped", withPort(other.IP(), 81)),
			serviceAt("stock", withPort(lab.HostV4, 8082)))

		h.sees(api.Netns, "db", "db", api.IP())
		h.refuses(web.Netns, h.addr("portless"))
		p := &paths{h: host}
		p.closed(web.Netns, h.addr("db"), lab.Port).
			open(web.Netns, h.addr("mapped"), anyPort, "other").closed(web.Netns, h.addr("unmapped"), anyPort).
			open(web.Netns, h.addr("stock"), anyPort, "stock").closed(other.Netns, h.addr("ready"), anyPort).try()
		contains(host, squeezed(operate(host, "policy", "drops")), "prod/web/main at "+web.IP()+" prod/db/main at "+db.IP()+" 80/tcp")
	})
}

func TestServicesUnderTheDropIn(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(host *lab.Host) {
		host.Connect()
		host.Sh("iptables -P FORWARD DROP")
		installDropIn(host, servicesKey)
		n := host.Conflist(nomadBridge)
		h := startServedHost(host)
		client, api := n.Add(h.Container("client")), n.Add(h.Container("api", 8080))
		h.restartWith(serviceAt("api", withPort(lab.HostV4, 8080)))
		h.sees(client.Netns, "api", "api", client.IP())
		h.sees(api.Netns, "api", "api", "172.26.64.1") // although Nomad asks for no hairpin
	})
}

// One host with many services serves the commands, the balance, the limits and the end of the feature.
func TestServicesAreListedBalancedAndRemoved(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(host *lab.Host) {
		host.Connect()
		untouched := host.Snapshot()
		n := host.Network("apps", `"builtin": true`, `"services": {"ranges": ["10.200.0.0/29"], "upstreams": ["127.0.0.1:5353"]}`)
		h := startServedHost(host)
		client := n.Add(h.Container("client"))

		// Eleven instances have no chain of their own. Each answers with a name of its own.
		var instances []string
		for port := 9000; port < 9012; port++ {
			h.NetnsAt(fmt.Sprint(port), h.Far.File).Serve(port)
			instances = append(instances, withPort(lab.FarV4, port))
		}
		many := serviceAt("many", instances...)
		many.Instances[0].State, many.Instances[0].Reason = catalog.NotReady, `check "alive" fails`
		many.Instances[1].NoShutdownDelay = true
		failing := serviceAt("failing", instances[0])
		failing.Instances[0].State = catalog.NotReady
		all := []catalog.Service{many, failing}
		for i := range 4 {
			all = append(all, serviceAt(fmt.Sprint("spare", i), instances[0]))
		}
		h.restartWith(all...)

		const each = 100
		answers := map[string]int{}
		for range 11 * each {
			answer, err := client.Ask(lab.UDP, h.addr("many"), anyPort)
			h.Must(err)
			answers[answer.Server]++
		}
		equal(host, "instances that got traffic", len(answers), 11)
		for server, count := range answers {
			if server == "9000" || count < each/2 || count > 2*each {
				t.Errorf("instance %s got %d of %d flows", server, count, 11*each)
			}
		}
		client.Reaches(h.addr("failing"), anyPort, "9000")

		contains(host, squeezed(operate(host, "services")), "many.prod "+h.addr("many")+" 11/12 -\n", "0/1 none is ready, so all get traffic",
			"spare3.prod - 0/1 no IPv4 address is free", "many.prod "+instances[0]+` - alloc-ma node no not-ready: check "alive" fails`)
		contains(host, squeezed(operate(host, "services", "many.prod")), instances[11]+" - alloc-ma node yes ready")
		tryOperate(host, "services", "nothing").exits(2)
		contains(host, operate(host, "list", "--prometheus"), `service_instances{nomad_namespace="prod",state="not-ready"} 2`,
			`services{nomad_namespace="prod",state="no-address"} 1`)
		contains(host, tryOperate(host, "doctor").exits(1), "services-limit", "spare3.prod", "no-shutdown-delay", "many.prod of job many")

		// The running agent writes lost files again.
		addr := h.addr("many")
		h.Sh("rm -r /var/lib/nomad-bridge-cni/services")
		h.Eventually(func() error { _, err := h.Try("ls /var/lib/nomad-bridge-cni/services/head.json"); return err })
		h.Eventually(func() error { _, err := client.Glance(lab.UDP, addr, anyPort); return err })

		h.agent.Terminate()
		contains(host, tryOperate(host, "doctor").exits(1), "agent-stopped")
		n.Del(client)
		operate(host, "reset")
		h.Unchanged(untouched)
	})
}

func TestServicesRefuseWhatCannotWork(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.Sh("ip route add 10.200.1.0/24 via " + lab.RouterV4)
		h.StartAgent()
		c := h.Container("web")
		for _, fault := range []struct{ keys, phrase string }{
			{`"services": {"ranges": ["192.0.2.128/25"]}`, "overlaps the network of the host's address"},
			{`"services": {"ranges": ["10.200.0.0/16"]}`, "overlaps the host's route to 10.200.1.0/24"},
			{`"services": {}, "subnets": ["172.26.130.0/24"]`, "overlaps 172.26.130.0/24 of network apps"},
			{`"services": {}, ` + delegates(`{"type": "macvlan", "master": "uplink0", `+lanIPAM4+`}`), "not the containers' gateway"},
		} {
			h.Refused(h.Network("apps", fault.keys).TryAdd(c), codeConfig, "services", fault.phrase)
			bare(h, c)
			lacks(h, h.Rules()+h.Sh("ip link"), "nomad_cni_services", services.SinkName)
		}
	})
}
