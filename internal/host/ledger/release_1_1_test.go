package ledger_test

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/model/desired"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// storeOf110 opens a fixture of release 1.1.0. Tests must only read it.
func storeOf110(name string) ledger.Store {
	return ledger.Store{Dir: "testdata/1.1.0/run/" + name, Durable: "testdata/1.1.0/var-lib/" + name}
}

// equalText compares a value as fmt.Sprint prints it.
func equalText(t *testing.T, what string, got any, want string) {
	t.Helper()
	if text := fmt.Sprint(got); text != want {
		t.Errorf("%s:\n got %s\nwant %s", what, text, want)
	}
}

// Parts of statesOf110 that many directories have in common.
const (
	webPorts     = " [8080/tcp 8080/udp]"
	webOnDefault = "attached web prod/shop [172.26.80.2]" + webPorts
	webByDropIn  = "attached web prod/shop [172.26.64.2]" + webPorts
	webOnBr0     = "attached web prod/shop [10.1.0.2]" + webPorts
	webOnCluster = "attached web prod/web [10.64.0.2 fd64::2]" + webPorts
	twoDualStack = "attached batch / [172.26.80.3 fd00:80::3] []; " +
		"attached web prod/shop [172.26.80.2 fd00:80::2] [192.0.2.10:8443/tcp 192.0.2.10:8443/udp 8080/tcp 8080/udp]"
	onlyFromLAN = " published [192.0.2.0/24 2001:db8:1::/64]"
)

// statesOf110 has the networks of each directory, and its records from the newest to the oldest.
var statesOf110 = map[string]struct{ networks, records string }{
	"default":   {"apps iptables", webOnDefault},
	"nftables":  {"apps nftables", twoDualStack},
	"iptables":  {"apps iptables", twoDualStack},
	"builtin":   {"apps nftables", twoDualStack},
	"published": {"apps nftables" + onlyFromLAN, twoDualStack},
	"init":      {"apps iptables" + onlyFromLAN + "; apps-nft nftables; macvlan iptables; nomad iptables", ""},

	"drop-in":          {"nomad iptables", webByDropIn},
	"drop-in-nftables": {"nomad nftables" + onlyFromLAN, webByDropIn},
	"adopted-drop-in":  {"nomad iptables", webByDropIn},
	"adopted-migrated": {"apps iptables", webOnBr0},

	"killed-add":            {"apps nftables", "adding web prod/shop []" + webPorts},
	"killed-add-in-portmap": {"apps iptables", "adding web prod/shop []" + webPorts},
	"killed-del":            {"apps nftables", "removing web prod/shop [10.1.0.2]" + webPorts},
	"reattaching":           {"apps nftables", ""},

	"macvlan":                    {"lan nftables", "attached web prod/shop [192.0.2.101 2001:db8:1::101]" + webPorts},
	"macvlan-fixed-host-address": {"lan iptables", "attached web prod/shop [192.0.2.100]" + webPorts},
	"macvlan-no-host-access":     {"lan nftables", "attached web prod/shop [192.0.2.100]" + webPorts},
	"ipvlan-l2":                  {"lan iptables", "attached web prod/shop [192.0.2.101]" + webPorts},
	"ipvlan-l3s":                 {"routed nftables", "attached web prod/shop [172.26.80.3 fd00:80::3]" + webPorts},
	"ptp":                        {"routed nftables", "attached web prod/shop [172.26.80.2 fd00:80::2]" + webPorts},
	"vlan":                       {"tagged nftables", "attached web prod/shop [10.1.0.2] []"},
	"vlan-gateway":               {"tagged iptables", webOnBr0},
	"two-bridges":                {"apps nftables", "attached web prod/shop [10.1.0.2 10.2.0.2]" + webPorts},
	"two-interfaces":             {"two-interfaces nftables", "attached web prod/shop [172.26.128.2 192.0.2.181]" + webPorts},
	"interface-down":             {"apps nftables", "attached web prod/shop [] []"},

	"stock-portmap":     {"apps nftables", webOnBr0},
	"contested":         {"apps nftables", "attached young / [172.26.80.3]" + webPorts + "; " + webOnDefault},
	"reusable-nsid":     {"apps nftables", webOnDefault},
	"unrecorded-leases": {"apps iptables", "attached web prod/shop [10.1.0.4]" + webPorts},
	"admin-rules":       {"apps iptables", webOnDefault},

	"policy": {
		"apps nftables",
		"attached unidentified / [172.26.80.5 fd00:80::5] []; attached build ci-7/make [172.26.80.4 fd00:80::4] []; " +
			"attached db prod/db [172.26.80.3 fd00:80::3] []; attached web prod/shop [172.26.80.2 fd00:80::2]" + webPorts,
	},
	"policy-unrecorded": {"apps iptables", "attached web prod/shop [10.1.0.3]" + webPorts},
	"policy-two-files": {
		"apps iptables; ci iptables; nomad iptables",
		webByDropIn + "; attached build ci-7/make [10.1.0.2] []; attached proxy platform/proxy [172.26.80.2] []",
	},
	"cluster":        {"mesh nftables", webOnCluster},
	"cluster-policy": {"mesh nftables", webOnCluster},
}

func describeNetworks(networks []model.Network) string {
	var lines []string
	for _, n := range networks {
		line := fmt.Sprint(n.Name, " ", n.Backend)
		if !n.Access.Equal(model.Access{}) {
			line += fmt.Sprintf(" %s %v", n.Access.Ingress, n.Access.AllowFrom)
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "; ")
}

func describeRecords(records []*model.Attachment) string {
	var lines []string
	for _, r := range records {
		lines = append(lines, fmt.Sprintf("%s %s %s/%s %v %v", r.Phase, r.ContainerID, r.Job.Namespace, r.Job.ID, r.Addrs(), r.Ports.Mappings))
	}
	return strings.Join(lines, "; ")
}

// A file is read whole if nothing of it is lost when it is written again.
func TestRelease110StateDirectoriesOpenWhole(t *testing.T) {
	entries, err := os.ReadDir("testdata/1.1.0/run")
	must(t, err)
	if len(entries) != len(statesOf110) {
		t.Errorf("found %d directories, want %d", len(entries), len(statesOf110))
	}
	for name, want := range statesOf110 {
		t.Run(name, func(t *testing.T) {
			released, rewritten := storeOf110(name), newStore(t)
			c := readAll(t, released)
			equalText(t, "networks", describeNetworks(c.networks), want.networks)
			equalText(t, "records", describeRecords(slices.Concat(c.ready, c.pending)), want.records)

			rewriteState(t, released, rewritten)
			keepsFiles(t, released, rewritten)
			notes, err := fs.Glob(os.DirFS(released.Dir), "*.json")
			must(t, err)
			for _, note := range notes {
				keepsScalars(t, note, readFile(t, released.Dir, note), readFile(t, rewritten.Dir, note))
			}
			if again := readAll(t, rewritten); !reflect.DeepEqual(again, c) {
				t.Errorf("read as %+v\nand after a write as %+v", c, again)
			}
		})
	}
}

// rewriteState reads the JSON files of one state directory, except for caches, into another.
func rewriteState(t *testing.T, from, to ledger.Store) {
	t.Helper()
	c := readAll(t, from)
	for _, n := range c.networks {
		must(t, to.PutNetwork(n))
	}
	for _, rec := range slices.Concat(c.ready, c.pending) {
		must(t, to.Put(rec))
	}
	for _, l := range c.hostLeases {
		must(t, to.PutHostLease(l))
	}
	copies, _, err := from.All(ledger.Reattaching)
	must(t, err)
	for _, rec := range copies {
		must(t, to.PutReattaching(rec))
	}
	must(t, to.PutNotes(model.Notes{}, from.Notes()))
	must(t, to.AddSysctlChanges(from.SysctlChanges()))
}

func TestRelease110NotesAreRead(t *testing.T) {
	switched := storeOf110("default").SysctlChanges()
	if len(switched) != 1 || switched[0].Key != "net/ipv4/ip_forward" || switched[0].From != "0" || switched[0].To != "1" {
		t.Errorf("sysctls: got %+v", switched)
	}

	owned := storeOf110("policy").Owned()
	if owned == nil || len(owned.Bridges) != 1 {
		t.Fatalf("owned: got %+v", owned)
	}
	equalText(t, "owned gateways", owned.Bridges[0].Gateways, "[172.26.80.1/20 fd00:80::1/64]")
	equalText(t, "filtered bridges", owned.Filtered, "[nomad-cni0]")
	equalText(t, "guarded links", owned.Guarded, "[nomad-cni0]")

	chains := storeOf110("admin-rules").Notes().AdminChains
	if len(chains) != 1 || chains[0].Name != "CNI-ADMIN" || chains[0].Family != model.IPv4 {
		t.Fatalf("admin chains: got %+v", chains)
	}
	equalText(t, "the operator's rules", chains[0].Rules, "[-d 203.0.113.1/32 -j DROP]")
	equalText(t, "the operator's lost rules", chains[0].Lost, "[-d 203.0.113.2/32 -j DROP]")

	copies, _, err := storeOf110("reattaching").All(ledger.Reattaching)
	if err != nil || len(copies) != 1 {
		t.Fatalf("reattaching: got %v, %v", copies, err)
	}
	equalText(t, "reattaching", []any{copies[0].ContainerID, copies[0].Addrs(), copies[0].Ports.Mappings},
		"[5f2e0c1a-0000-4000-8000-000000000001 [172.26.80.2] [8080/tcp 8080/udp]]")

	leases := storeOf110("unrecorded-leases").UnrecordedLeases("/var/lib/cni/networks/apps")
	equalText(t, "unrecorded leases", leases, "map[10.1.0.2:{0 running} 10.1.0.3:{1798604950395111811 dead}]")
}

func describeRealm(d policy.StoredRealm, p *spec.Policy) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s %s isolates=%t rules=%d", d.File, p.Mode(), p.IsolateNamespaces, len(p.Rules))
	for _, n := range d.Networks {
		fmt.Fprintf(&text, ", %s", n.Name)
		for _, m := range n.Unrecorded {
			fmt.Fprintf(&text, " with %v at %v", m.Addrs, m.Veths)
		}
	}
	return text.String()
}

func TestRelease110PoliciesInForceOpenWhole(t *testing.T) {
	for name, want := range map[string][]string{
		"policy": {"/run/lab/policy.json enforce isolates=true rules=2, apps"},
		"policy-unrecorded": {
			"/run/lab/policy.json audit isolates=true rules=0, apps with [10.1.0.2] at [{veth1e592616 ee:cd:a7:23:8c:03 br0}]",
		},
		"policy-two-files": {
			"/run/lab/egress.json enforce isolates=false rules=1, ci",
			"/run/lab/policy.json enforce isolates=true rules=1, apps, nomad",
		},
		"cluster-policy": {"/var/lib/policy.json enforce isolates=true rules=0, mesh"},
	} {
		t.Run(name, func(t *testing.T) {
			released, rewritten := storeOf110(name), newStore(t)
			realms, err := realmsIn(released)
			must(t, err)
			var got []string
			for _, d := range realms {
				p, err := spec.Parse(d.Text)
				must(t, err)
				got = append(got, describeRealm(d, p))
				must(t, policy.FilesIn(rewritten).Put(d))

				// The stored index names the kernel's sets that hold the running containers.
				index, err := tables.Index(d.File, d.Text)
				must(t, err)
				// The mode is new in it, and the first comparison after an upgrade adds that. Each selector had
				// a fifth field, which is passed over.
				stored := regexp.MustCompile("(\x01(?:[^\x00]*\x00){3}[^\x00]*)\x00[^\x01]*").ReplaceAllString(d.Index, "$1")
				if stored != strings.Replace(index, "\x00audit", "", 1) {
					t.Errorf("%s has the index %q, and would now get %q", d.File, d.Index, index)
				}
			}
			equalText(t, "policies", got, fmt.Sprint(want))
			// A file under another name would stay beside the one that replaces it.
			names := func(s ledger.Store) []string { return slices.Sorted(maps.Keys(filesIn(t, s.Dir+"/policies"))) }
			equalText(t, "the files after a write", names(rewritten), fmt.Sprint(names(released)))
		})
	}
}

// filesIn returns the text of every file below a directory, by its relative path.
func filesIn(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	must(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[path] = string(readFile(t, dir, path))
		}
		return err
	}))
	return files
}

// That fixture's policy has every key that a policy file could have in 1.1.0.
func TestRelease110PolicyFileKeepsItsMeaning(t *testing.T) {
	realms, err := realmsIn(storeOf110("policy"))
	if err != nil || len(realms) != 1 {
		t.Fatalf("got %v, %v", realms, err)
	}
	p, err := spec.Parse(realms[0].Text)
	must(t, err)
	if !p.AllowUnidentified {
		t.Error("a container with no identity is refused")
	}
	job := func(namespace, id, group string) spec.Endpoint {
		return spec.Endpoint{Kind: spec.Container, Job: model.Job{Namespace: namespace, ID: id, Group: group}}
	}
	outside := func(addr string) spec.Endpoint { return spec.Endpoint{Addr: netip.MustParseAddr(addr)} }
	db, front, back, build := job("prod", "db", "main"), job("prod", "shop", "front"), job("prod", "shop", "back"), job("ci-7", "make", "main")
	host := spec.Endpoint{Kind: spec.Host}
	for _, c := range []struct {
		from, to spec.Endpoint
		protocol spec.Protocol
		port     uint16
		allowed  bool
	}{
		{front, db, spec.TCP, 5432, true},
		{front, db, spec.UDP, 5432, false},
		{back, db, spec.TCP, 5432, false},
		{host, db, spec.TCP, 80, true},
		{outside("2001:db8:1::50"), db, spec.UDP, 8099, true},
		{outside("2001:db8:1::50"), db, spec.UDP, 8100, false},
		{outside("2001:db8:1::50"), db, spec.SCTP, 9, true},
		{outside("2001:db8:2::50"), db, spec.SCTP, 9, false},
		{db, front, spec.TCP, 80, false},
		{back, front, spec.TCP, 80, true},
		{job("dev", "shop", "front"), front, spec.TCP, 80, false},
		{outside("192.0.2.50"), front, spec.TCP, 80, true},
		{build, outside("198.51.100.2"), spec.TCP, 443, true},
		{build, outside("10.0.0.1"), spec.TCP, 443, false},
		{build, host, spec.UDP, 53, true},
		{build, host, spec.TCP, 53, true},
		{build, host, spec.TCP, 443, false},
	} {
		port := spec.PortOf(c.protocol, c.port)
		if got := spec.Judge(p.Party(c.from), p.Party(c.to), port).Allowed(); got != c.allowed {
			t.Errorf("%s to %s, %s: allowed is %t", c.from, c.to, port, got)
		}
	}
}

func describeNode(n topology.Node) string {
	return fmt.Sprintf("%s %s %v %v %d", n.ID, n.Name, n.Subnets, n.Addrs, n.MTU)
}

func TestRelease110ClusterFilesOpenWhole(t *testing.T) {
	for name, want := range map[string]struct {
		self, peer string
		seen       string
		remote     string
	}{
		"cluster": {self: "21258b7abafd3b11c4b8d491670a817b", peer: "a0ef1b5dce4be857bb8d52f77b66b1e1", seen: "map[10.64.0.0/24:12]", remote: "[]"},
		"cluster-policy": {
			self: "514b04d0f02c7cc7c3c50ecc40cf279f", peer: "c93662db10ef78c8477083435691ca55", seen: "map[10.64.0.0/24:13]",
			remote: "[[10.64.1.2 fd64:0:0:1::2 10.64.1.3 fd64:0:0:1::3] prod/db/main [10.64.1.4 fd64:0:0:1::4] //]",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := storeOf110(name)
			memberships, err := cluster.FilesIn(s).Memberships()
			must(t, err)
			peers, err := cluster.FilesIn(s).Peers("mesh")
			must(t, err)
			if len(memberships) != 1 || len(peers) != 1 {
				t.Fatalf("got the memberships %+v and the peers %+v", memberships, peers)
			}
			m := topology.Mesh{Membership: memberships[0], Peers: peers}
			must(t, m.Check())
			equalText(t, "the node's ID", cluster.FilesIn(s).KnownNodeID(), want.self)
			equalText(t, "the settings", []any{m.Network, m.Interface, m.Ranges, m.Tunnel, m.VNI, m.Port},
				"[mesh eth0 [10.64.0.0/12 by /24 fd64::/48 by /64] auto 14722983 4789]")
			equalText(t, "the node", describeNode(m.Self), want.self+" a [10.64.0.0/24 fd64::/64] [192.0.2.1/24 2001:db8:1::1/64] 1500")
			equalText(t, "its peer", describeNode(peers[0]), want.peer+" b [10.64.1.0/24 fd64:0:0:1::/64] [198.51.100.2/24 2001:db8:2::2/64] 1500")
			equalText(t, "the indexes seen", cluster.FilesIn(s).Seen("mesh"), want.seen)
			if n := s.Network("mesh"); n == nil || !m.Matches(*n) {
				t.Errorf("the membership does not match the stored network %+v", n)
			}

			lists, err := listsIn(s)
			must(t, err)
			var remote []string
			for _, list := range lists {
				for _, c := range list.Containers {
					remote = append(remote, fmt.Sprintf("%v %s/%s/%s", c.Addrs, c.Job.Namespace, c.Job.ID, c.Job.Group))
				}
			}
			equalText(t, "the peer's jobs", remote, want.remote)

			keepsClusterFiles(t, s, m, lists)
		})
	}
}

// keepsClusterFiles writes what was read from a fixture to a new directory. It fails unless
// that has the same files, with all of their values.
func keepsClusterFiles(t *testing.T, released ledger.Store, m topology.Mesh, lists []topology.PeerContainers) {
	t.Helper()
	rewritten := ledger.Store{Durable: t.TempDir()}
	must(t, cluster.FilesIn(rewritten).PutMesh(m))
	must(t, cluster.FilesIn(rewritten).PutSeen(m.Network, cluster.FilesIn(released).Seen(m.Network)))
	for _, list := range lists {
		must(t, cluster.FilesIn(rewritten).PutList(list))
	}
	before, after := filesIn(t, cluster.FilesIn(released).MeshDir(m.Network)), filesIn(t, cluster.FilesIn(rewritten).MeshDir(m.Network))
	// Nodes need no longer agree on a policy, nor remember what they have told each other.
	delete(before, "published")
	before["membership.json"] = strings.Replace(before["membership.json"], `"policy":true,`, "", 1)
	for _, name := range slices.Sorted(maps.Keys(before)) {
		if filepath.Ext(name) == ".json" {
			keepsScalars(t, name, []byte(before[name]), []byte(after[name]))
		} else {
			equalText(t, name, after[name], before[name])
		}
	}
}

func realmsIn(store ledger.Store) ([]policy.StoredRealm, error) {
	part, err := policy.FilesIn(store).Read()
	return part.Realms, err
}

// listsIn reads the peers' containers as a transaction does, and fails on any warning.
func listsIn(store ledger.Store) ([]topology.PeerContainers, error) {
	var warnings strings.Builder
	h := &reconcile.Host{Store: store, Log: slog.New(slog.NewTextHandler(&warnings, nil))}
	part, err := cluster.Feature{}.Load(h, reconcile.Whole, nil)
	if warnings.Len() > 0 {
		err = errors.New(warnings.String())
	}
	return cluster.PartOf(desired.Snapshot{}.WithPart(part)).Lists, err
}
