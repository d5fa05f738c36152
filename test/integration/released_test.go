package integration

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

var releasedRecords = flag.String("released-records", "", "directory in which TestWriteReleasedRecords writes the fixtures that are missing")

// recordScenario is a series of calls to the released binary. The state directory
// that they leave is a fixture of internal/ledger.
type recordScenario struct {
	name     string
	firewall lab.Firewall
	// shows holds, for a pattern of file names, text that the scenario is there to capture.
	shows map[string]string
	run   func(h *lab.Host)
}

// TestWriteReleasedRecords is run by `make released-records`. It leaves existing
// fixtures alone. Without the flag it only proves, with one scenario, that it works.
func TestWriteReleasedRecords(t *testing.T) {
	t.Parallel()
	scenarios := recordScenarios
	if *releasedRecords == "" {
		scenarios = scenarios[:1]
	}
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			if !lab.Isolate(t) {
				return
			}
			fixture := "/run/lab/fixture"
			if *releasedRecords != "" {
				fixture = filepath.Join(*releasedRecords, s.name)
			}
			if _, err := os.Stat(fixture); err == nil {
				t.Skipf("%s exists", fixture)
			}
			h := lab.NewHost(t, s.firewall)
			h.Sh("hostname node-a") // a hostAccess link's MAC is made from it
			h.InstallRelease()
			h.Connect()
			s.run(h)
			for pattern, text := range s.shows {
				contains(h, h.Sh("cat "+lab.StateDir+"/"+pattern), text)
			}
			h.KeepFixture(lab.StateDir, fixture)
		})
	}
}

// allocation returns a container with the arguments that Nomad sends.
func allocation(h *lab.Host, id string, hostPorts ...int) *lab.Container {
	c := h.Container(id, hostPorts...)
	c.Args = [][2]string{
		{"IgnoreUnknown", "true"}, {"NOMAD_NAMESPACE", "prod"}, {"NOMAD_JOB_ID", "shop"}, {"NOMAD_GROUP_NAME", "front"}, {"NOMAD_ALLOC_ID", id},
	}
	return c
}

// installReleasedDropIn switches the drop-in on with the binary in lab.InstallDir.
func installReleasedDropIn(h *lab.Host, keys ...string) {
	dropInSettings(h, keys...)
	h.RunInstalled("drop-in", "install", dropInDir)
	h.Path = append([]string{dropInDir}, h.Path...)
}

// killedIn fails the test unless the binary dies in call, right after a delegate's work.
func killedIn(h *lab.Host, plugin string, call func() error) {
	h.T.Helper()
	defer h.Shadow(plugin, `[ $CNI_COMMAND != VERSION ] || { real; exit; }; real >/dev/null; `+killCaller)()
	if call() == nil {
		h.T.Fatalf("the call survived the kill in %s", plugin)
	}
}

func twoOnABridge(keys ...string) func(h *lab.Host) {
	return func(h *lab.Host) {
		n := h.Network("apps", keys...)
		web := allocation(h, "web", 8080)
		web.Mappings = append(web.Mappings, lab.Ports(lab.HostV4, 8443)...)
		n.Add(web)
		n.Add(h.Container("batch"))
	}
}

func oneByDropIn(keys ...string) func(h *lab.Host) {
	return func(h *lab.Host) {
		installReleasedDropIn(h, keys...)
		h.Conflist(nomadBridge).Add(allocation(h, "web", 8080))
	}
}

func oneOn(name string, keys ...string) func(h *lab.Host) {
	return func(h *lab.Host) { h.Network(name, keys...).Add(allocation(h, "web", 8080)) }
}

func needing(link string, run func(h *lab.Host)) func(h *lab.Host) {
	return func(h *lab.Host) {
		h.NeedLink(link)
		run(h)
	}
}

const (
	restricted = `"ingress": "published", "allowFrom": ["192.0.2.0/24", "2001:db8:1::/64"]`
	webRecord  = "attachments/web@eth0.json"
	webPending = "pending/web@eth0.json"
)

// everyKeyPolicy has every key of a policy file, every kind of peer and of port, a comment
// and trailing commas.
const everyKeyPolicy = `{
  "version": 1,
  "mode": "enforce",
  "isolateNamespaces": true,
  "unidentified": "allow",
  "rules": [
    // The database answers its clients, and opens no connection of its own.
    {"name": "database",
     "select": {"namespace": "prod", "job": "db"},
     "ingress": [{"from": [{"namespace": "prod", "job": "shop", "group": "front"}], "ports": ["5432/tcp"]},
                 {"from": [{"cidr": "2001:db8:1::/64"}], "ports": ["8000-8099/udp", "9/sctp"]}],
     "egress": []},
    {"name": "builds",
     "select": {"namespace": "ci-*"},
     "egress": [{"to": [{"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}], "ports": ["443/tcp"]},
                {"to": [{"host": true}], "ports": ["53"]}]},
  ],
}
`

var recordScenarios = []recordScenario{
	{"nftables", lab.NFTables, map[string]string{webRecord: `"backend":"nftables"`}, twoOnABridge(dualStack)},
	{"iptables", lab.IPTablesNFT, map[string]string{webRecord: `"backend":"iptables"`}, twoOnABridge(dualStack)},
	{"published", lab.NFTables, map[string]string{"networks/apps.json": `"ingress":"published","allowFrom"`}, twoOnABridge(dualStack, restricted)},
	{"drop-in", lab.IPTablesNFT, map[string]string{webRecord: `"dropIn":[`, "networks/nomad.json": `"companions"`}, oneByDropIn()},
	{"drop-in-nftables", lab.NFTables, map[string]string{webRecord: `"ingress":"published"`}, oneByDropIn(restricted)},
	{"adopted-drop-in", lab.IPTablesNFT, map[string]string{webRecord: `"order":0`}, func(h *lab.Host) {
		n := h.Conflist(nomadBridge)
		c := n.Add(allocation(h, "web", 8080))
		n.Add(h.Container("unchecked", 8081))
		installReleasedDropIn(h)
		n.Check(c)
	}},
	{"adopted-migrated", lab.IPTablesLegacy, map[string]string{webRecord: `"stock":true`}, func(h *lab.Host) {
		stock := stockNetwork(h, "apps", bridge("br0", "10.1.0.0/24"), `{"type": "firewall"}`, portmap)
		c := stock.Add(allocation(h, "web", 8080))
		h.Conflist(string(h.RunInstalled("migrate", stock.File))).Check(c)
	}},
	{"killed-add", lab.NFTables, map[string]string{webPending: `"before"`}, func(h *lab.Host) {
		n, c := h.Network("apps"), allocation(h, "web", 8080)
		killedIn(h, "bridge", func() error { return n.TryAdd(c) })
	}},
	{"killed-add-in-portmap", lab.IPTablesNFT, map[string]string{webPending: `"mappings"`}, func(h *lab.Host) {
		n, c := h.Network("apps"), allocation(h, "web", 8080)
		killedIn(h, "portmap", func() error { return n.TryAdd(c) })
	}},
	{"killed-del", lab.NFTables, map[string]string{webPending: `"result"`}, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "tuning"}`, portmap))
		c := n.Add(allocation(h, "web", 8080))
		killedIn(h, "tuning", func() error { return n.TryDel(c) })
	}},
	{"init", lab.IPTablesNFT, map[string]string{"networks/apps.json": `"bridges"`, "networks/nomad.json": "NOMAD-ADMIN"}, func(h *lab.Host) {
		h.Network("apps", dualStack, restricted)
		h.Shipped("bridge-nftables")
		h.Shipped("macvlan")
		h.RunInstalled("init", "--nomad-bridge")
	}},
	{
		"macvlan", lab.NFTables, map[string]string{"hostlinks/*": `"ipam"`},
		oneOn("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", "mode": "bridge", `+lanIPAM+`}`, portmap)),
	},
	{
		"macvlan-fixed-host-address", lab.IPTablesNFT, map[string]string{"hostlinks/*": "192.0.2.99"},
		oneOn("lan", `"hostAccess": {"address": "192.0.2.99"}`, delegates(`{"type": "macvlan", "mtu": 1400, `+lanIPAM4+`}`, portmap)),
	},
	{
		"macvlan-no-host-access", lab.NFTables, map[string]string{webRecord: `"warnings"`},
		oneOn("lan", delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)),
	},
	{
		"ipvlan-l2", lab.IPTablesNFT, map[string]string{"hostlinks/*": `"kind":"ipvlan"`},
		needing("ipvlan", oneOn("lan", `"hostAccess": {}`, delegates(`{"type": "ipvlan", "mode": "l2", `+lanIPAM4+`}`, portmap))),
	},
	{
		"ipvlan-l3s", lab.NFTables, map[string]string{webRecord: `"keepSourceOn"`},
		needing("ipvlan", oneOn("routed", `"hostAccess": {}`, delegates(`{"type": "ipvlan", "mode": "l3s", `+routedIPAM+`}`, portmap))),
	},
	{
		"vlan", lab.NFTables, map[string]string{webRecord: `"pvid":true`},
		needing("bridge", oneOn("tagged", delegates(`{"type": "bridge", "bridge": "br0", "vlan": 7, "portIsolation": true, "promiscMode": true,
			"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`))),
	},
	{
		"vlan-gateway", lab.IPTablesNFT, map[string]string{webRecord: `"unmarked":true`},
		needing("bridge", oneOn("tagged", delegates(bridge("br0", "10.1.0.0/24", `"vlan": 7`), portmap))),
	},
	{
		"ptp", lab.NFTables, map[string]string{webRecord: `"type":"ptp"`},
		oneOn("routed", delegates(`{"type": "ptp", "ipMasq": true, `+routedIPAM+`}`, `{"type": "firewall"}`, portmap)),
	},
	{"two-interfaces", lab.NFTables, map[string]string{webRecord: `"advertise":"lan0"`}, func(h *lab.Host) {
		h.Shipped("two-interfaces").Add(allocation(h, "web", 8080))
	}},
	{
		"two-bridges", lab.NFTables, map[string]string{webRecord: `"bypass"`},
		oneOn("apps", delegates(bridge("br0", "10.1.0.0/24"),
			`{"type": "bridge", "bridge": "br1", "ifName": "eth1", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.2.0.0/24"}}`, portmap)),
	},
	{
		"stock-portmap", lab.NFTables, map[string]string{webRecord: `"opaque":true`},
		oneOn("apps", delegates(bridge("br0", "10.1.0.0/24"),
			`{"type": "portmap", "capabilities": {"portMappings": true}, "backend": "iptables", "conditionsV4": ["!", "-s", "198.51.100.0/24"]}`)),
	},
	{
		"interface-down", lab.NFTables, map[string]string{webRecord: `"dormant":true`},
		oneOn("apps", delegates(`{"type": "bridge", "bridge": "br0", "disableContainerInterface": true}`)),
	},
	{"contested", lab.NFTables, map[string]string{webRecord: `"refused":["other"]`, "attachments/young@eth0.json": `"warnings"`}, func(h *lab.Host) {
		n := h.Network("apps")
		web := n.Add(allocation(h, "web", 8080))
		n.Add(h.Container("young", 8080))
		h.Refused(h.Network("other", delegates(bridge("br0", "10.1.0.0/24"))).TryAdd(web), codeInterfaceExists)
	}},
	{"reusable-nsid", lab.NFTables, map[string]string{webRecord: `"cookie"`}, func(h *lab.Host) {
		c := allocation(h, "web", 8080)
		h.Sh("ip netns set web 7")
		h.Network("apps").Add(c)
	}},
	{"unrecorded-leases", lab.IPTablesNFT, map[string]string{"guests/*": `"vacantAt"`}, func(h *lab.Host) {
		entry := bridge("br0", "10.1.0.0/24")
		stock := stockNetwork(h, "apps", entry)
		stock.Add(h.Container("running"))
		stock.Add(h.Container("dead")).Die()
		// The ADD of a container that still has an old lease judges all the others too.
		stock.Add(h.Container("web")).Die()
		h.Sh("touch -d yesterday " + leases + "apps/*")
		h.Network("apps", delegates(entry, portmap)).Add(allocation(h, "web", 8080))
	}},
	{"default", lab.IPTablesNFT, map[string]string{"sysctls.json": "ip_forward", "claims.json": "nomad-cni0"}, func(h *lab.Host) {
		h.Shipped("bridge").Add(allocation(h, "web", 8080))
	}},
	{"builtin", lab.NFTables, map[string]string{webRecord: `"leaseDir"`}, twoOnABridge(dualStack, `"builtin": true`)},
	{"admin-rules", lab.IPTablesNFT, map[string]string{"admin-chains.json": `"lost"`}, func(h *lab.Host) {
		n := h.Network("apps")
		web := n.Add(allocation(h, "web", 8080))
		h.Sh("iptables -A CNI-ADMIN -d 203.0.113.1 -j DROP; iptables -A CNI-ADMIN -d 203.0.113.2 -j DROP")
		n.Check(web)
		h.Sh("iptables -F; iptables -X")
		n.Check(web)
		h.Sh("iptables -A CNI-ADMIN -d 203.0.113.1 -j DROP")
		n.Check(web)
	}},
	{"reattaching", lab.NFTables, map[string]string{"reattaching/*": `"mappings"`}, func(h *lab.Host) {
		docker := startFakeDocker(h)
		n := h.Conflist(`{"cniVersion": "1.0.0", "name": "apps", "plugins": [
			{"type": "nomad-bridge-cni", "capabilities": {"portMappings": true}}, {"type": "tuning"}]}`)
		c := allocation(h, "5f2e0c1a-0000-4000-8000-000000000001", 8080)
		n.Add(docker.pause(c))
		c.Die()
		docker.pause(c)
		h.Shadow("tuning", `[ $CNI_COMMAND != ADD ] || fail injected`)
		h.Sh("! NETCONFPATH=" + lab.ConfDir + " CNI_PATH=" + strings.Join(h.Path, ":") + " " +
			lab.InstallDir + "/nomad-bridge-cni repair --docker-socket " + fakeDockerSocket)
	}},
	{"policy", lab.NFTables, map[string]string{"policies/*": `"fromRuntime":true`}, func(h *lab.Host) {
		h.WritePolicy(everyKeyPolicy)
		n := h.Network("apps", dualStack, lab.PolicyKey)
		n.Add(allocation(h, "web", 8080))
		n.Add(h.Container("db").As("prod/db"))
		n.Add(h.Container("build").As("ci-7/make"))
		n.Add(h.Container("unidentified"))
	}},
	{"policy-unrecorded", lab.IPTablesNFT, map[string]string{"policies/*": `"unrecorded"`}, func(h *lab.Host) {
		entry := bridge("br0", "10.1.0.0/24")
		stockNetwork(h, "apps", entry).Add(h.Container("running"))
		h.Network("apps", delegates(entry, portmap)).Add(allocation(h, "web", 8080))
		h.WritePolicy(`{"version": 1, "mode": "audit", "isolateNamespaces": true}`)
		h.Network("apps", delegates(entry, portmap), lab.PolicyKey)
		h.RunInstalled("policy", "apply")
	}},
	{"policy-two-files", lab.IPTablesNFT, map[string]string{"policies/*": `"name":"nomad"`}, func(h *lab.Host) {
		h.WritePolicy(h.ShippedPolicy("tenants"))
		h.Network("apps", lab.PolicyKey).Add(h.Container("proxy").As("platform/proxy"))
		h.Write("/run/lab/egress.json", h.ShippedPolicy("egress"), 0o644)
		ci := h.Network("ci", `"policyFile": "/run/lab/egress.json"`, delegates(bridge("br0", "10.1.0.0/24")))
		ci.Add(h.Container("build").As("ci-7/make"))
		oneByDropIn(lab.PolicyKey)(h)
	}},
}
