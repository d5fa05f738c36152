package ledger_test

import (
	"bytes"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

const releasedDir = "testdata/v1"

var (
	open       = model.Access{Ingress: model.IngressOpen}
	restricted = model.Access{
		Ingress:   model.IngressPublished,
		AllowFrom: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8:1::/64")},
	}
)

// releasedStates says, for each directory, what the calls that left it asked for.
// A conflist with a firewall entry is open unless it says otherwise.
var releasedStates = map[string]struct {
	access model.Access
	// pending is the phase of the record on that folder, if there is one.
	pending model.Phase
}{
	"published":        {access: restricted},
	"drop-in-nftables": {access: restricted},

	"nftables":         {access: open},
	"iptables":         {access: open},
	"drop-in":          {access: open},
	"adopted-drop-in":  {access: open},
	"adopted-migrated": {access: open},
	"ptp":              {access: open},
	"two-interfaces":   {access: open},
	"contested":        {access: open},
	"reusable-nsid":    {access: open},

	"macvlan":                    {},
	"macvlan-fixed-host-address": {},
	"macvlan-no-host-access":     {},
	"ipvlan-l2":                  {},
	"ipvlan-l3s":                 {},
	"vlan":                       {},
	"vlan-gateway":               {},
	"two-bridges":                {},
	"stock-portmap":              {},
	"interface-down":             {},
	"unrecorded-leases":          {},
	"killed-del":                 {pending: model.Removing},

	// The release stored no access before a network's first ADD had ended.
	"init":                  {},
	"killed-add":            {pending: model.Adding},
	"killed-add-in-portmap": {pending: model.Adding},
}

func TestReleasedStateDirectoriesOpenWhole(t *testing.T) {
	entries, err := os.ReadDir(releasedDir)
	must(t, err)
	opened := 0
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		opened++
		t.Run(entry.Name(), func(t *testing.T) {
			want, known := releasedStates[entry.Name()]
			if !known {
				t.Fatal("releasedStates lacks this directory")
			}
			released, rewritten := ledger.Store{Dir: filepath.Join(releasedDir, entry.Name())}, newStore(t)
			c := readAll(t, released)
			if len(c.networks) == 0 || (len(c.pending) > 0) != (want.pending != "") {
				t.Errorf("got %d networks and %d pending records", len(c.networks), len(c.pending))
			}
			for _, n := range c.networks {
				hasAccess(t, n, want.access)
				must(t, rewritten.PutNetwork(n))
			}
			for phase, records := range map[model.Phase][]*model.Attachment{model.Attached: c.ready, want.pending: c.pending} {
				for _, rec := range records {
					if rec.Phase != phase {
						t.Errorf("%s is %s, want %s", rec, rec.Phase, phase)
					}
					hasAccess(t, rec.Network, want.access)
					must(t, rewritten.Put(rec))
				}
			}
			for _, l := range c.hostLeases {
				must(t, rewritten.PutHostLease(l))
			}
			keepsFiles(t, released, rewritten)
			if again := readAll(t, rewritten); !reflect.DeepEqual(again, c) {
				t.Errorf("read as %+v\nand after a write as %+v", c, again)
			}
			if d := released.Digest(); d != nil {
				t.Errorf("a digest of an earlier format is trusted: %+v", d)
			}
		})
	}
	if opened != len(releasedStates) {
		t.Errorf("found %d directories, want %d", opened, len(releasedStates))
	}
}

type contents struct {
	networks       []model.Network
	hostLeases     []model.HostLease
	ready, pending []*model.Attachment
}

func readAll(t *testing.T, s ledger.Store) (c contents) {
	t.Helper()
	records := func(folder ledger.Folder) []*model.Attachment {
		all, damaged, err := s.All(folder)
		if err != nil || len(damaged) > 0 {
			t.Fatalf("%s: damaged %v, %v", folder, damaged, err)
		}
		return all
	}
	var err error
	c.networks, err = s.Networks()
	must(t, err)
	c.hostLeases, err = s.HostLeases()
	must(t, err)
	c.ready, c.pending = records(ledger.Ready), records(ledger.Pending)
	return c
}

// keepsFiles fails unless each record, network and host link of released is in
// rewritten too, with all of its scalars.
func keepsFiles(t *testing.T, released, rewritten ledger.Store) {
	t.Helper()
	names, err := fs.Glob(os.DirFS(released.Dir), "*/*.json")
	must(t, err)
	for _, name := range names {
		if !strings.HasPrefix(name, "guests/") {
			keepsScalars(t, name, readFile(t, released.Dir, name), readFile(t, rewritten.Dir, name))
		}
	}
}

func readFile(t *testing.T, dir, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, name))
	must(t, err)
	return data
}

func hasAccess(t *testing.T, n model.Network, want model.Access) {
	t.Helper()
	if !n.Access.Equal(want) {
		t.Errorf("network %s has the access %v, want %v", n.Name, n.Access, want)
	}
}

// The release kept access only in a network's subnets. `init` stored a network
// without any, and subnets of a single container are only in its record.
func TestReleasedRecordsTellTheAccessThatTheNetworkFileLacks(t *testing.T) {
	const web, batch = "attachments/web@eth0.json", "attachments/batch@eth0.json"
	file := func(name string) []byte { return readFile(t, releasedDir, name) }
	afterInit := file("init/networks/apps.json")
	limited := bytes.Replace(file("macvlan-no-host-access/"+web), []byte(`"peers":`), []byte(`"allowFrom":["192.0.2.0/24"],"peers":`), 1)
	for name, c := range map[string]struct {
		network string
		files   map[string][]byte
		want    model.Access
	}{
		"init beside a container": {"apps", map[string][]byte{"networks/apps.json": afterInit, web: file("published/" + web)}, restricted},
		// The ADD of published/batch came later than that of published/web.
		"the newest record counts": {"apps", map[string][]byte{
			"networks/apps.json": afterInit, batch: file("published/" + batch),
			web: bytes.ReplaceAll(file("published/"+web), []byte(`"published"`), []byte(`"open"`)),
		}, restricted},
		"a newer record without subnets does not": {"apps", map[string][]byte{
			"networks/apps.json": afterInit, web: file("published/" + web),
			batch: bytes.ReplaceAll(file("published/"+batch), []byte(`"segments":`), []byte(`"unknown":`)),
		}, restricted},
		"another network's record": {"apps", map[string][]byte{"networks/apps.json": afterInit, web: file("drop-in-nftables/" + web)}, model.Access{}},
		"the file's own subnets":   {"apps", map[string][]byte{"networks/apps.json": file("published/networks/apps.json"), web: file("nftables/" + web)}, restricted},
		"a single container's subnet": {
			"lan", map[string][]byte{"networks/lan.json": file("macvlan-no-host-access/networks/lan.json"), web: limited},
			model.Access{AllowFrom: restricted.AllowFrom[:1]},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			for path, data := range c.files {
				must(t, os.WriteFile(filepath.Join(s.Dir, path), data, 0o600))
			}
			n := s.Network(c.network)
			if n == nil {
				t.Fatal("the network is not read")
			}
			hasAccess(t, *n, c.want)

			// Once the file says so itself, even "no limit" holds over the records.
			n.Access = model.Access{}
			must(t, s.PutNetwork(*n))
			hasAccess(t, *s.Network(c.network), model.Access{})
		})
	}
}

// The release did not say whether "open" was configured or the firewall entry's default.
// It must hold for its containers once a conflist without the key has set the access.
func TestReleasedOpenSubnetsStayOpenByDefault(t *testing.T) {
	for dir, want := range map[string]model.Ingress{"nftables": model.IngressOpen, "published": "", "two-bridges": ""} {
		c := readAll(t, ledger.Store{Dir: filepath.Join(releasedDir, dir)})
		for _, n := range []model.Network{c.networks[0], c.ready[0].Network} {
			if got := n.Subnets[0].WithAccess(model.Access{}).Ingress; got != want {
				t.Errorf("%s: the default is %q, want %q", dir, got, want)
			}
		}
	}
}

func TestReleasedUnrecordedLeasesAreRead(t *testing.T) {
	s := ledger.Store{Dir: filepath.Join(releasedDir, "unrecorded-leases")}
	leases := s.UnrecordedLeases("/var/lib/cni/networks/apps")
	running, known := leases[netip.MustParseAddr("10.1.0.2")]
	if dead := leases[netip.MustParseAddr("10.1.0.3")]; len(leases) != 2 || !known || running.GoneStamp != 0 || dead.GoneStamp == 0 {
		t.Errorf("got %v", leases)
	}
}
