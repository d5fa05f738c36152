package desired_test

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/portmap"
)

// refuses fails unless err has the code and the text, or is nil for no text.
func refuses(t *testing.T, name string, err error, code cnierr.Code, text string) {
	t.Helper()
	if (err == nil) != (text == "") || (err != nil && (cnierr.CodeOf(err) != code || !strings.Contains(err.Error(), text))) {
		t.Errorf("%s: got %v, want %q with code %d", name, err, text, code)
	}
}

// batch is another network on the bridge and subnet of apps.
var batch = apps.with(func(c *conflist) { c.name = "batch" })

func TestClash(t *testing.T) {
	span := func(subnet, first, last string) model.Range {
		return model.Range{Subnet: netip.MustParsePrefix(subnet), First: netip.MustParseAddr(first), Last: netip.MustParseAddr(last)}
	}
	low, high := span("10.1.0.0/24", "10.1.0.2", "10.1.0.99"), span("10.1.0.0/24", "10.1.0.100", "10.1.0.200")
	edge, wide := span("10.1.0.0/24", "10.1.0.99", "10.1.0.99"), span("10.1.0.0/16", "10.1.9.2", "10.1.9.99")
	other := span("10.2.0.0/24", "10.2.0.2", "10.2.0.99")
	six, otherSix := span("fd00:1::/64", "fd00:1::2", "fd00:1::99"), span("fd00:2::/64", "fd00:2::2", "fd00:2::99")
	routed := func(dir, link string, ranges ...model.Range) model.Pool {
		return model.Pool{Dir: dir, Link: link, Routed: true, Ranges: ranges}
	}
	for name, c := range map[string]struct {
		a, b model.Pool
		want string
	}{
		"apart":                         {routed("a", "br0", low), routed("b", "br1", other), ""},
		"one address in common":         {routed("a", "br0", low), routed("b", "br0", edge), "separate leases"},
		"the same leases":               {routed("a", "br0", low), routed("a", "br0", low), ""},
		"leases kept elsewhere":         {routed("a", "br0", low), routed("", "br0", low), ""},
		"two ranges of one subnet":      {routed("a", "br0", low), routed("b", "br0", high), ""},
		"one subnet on two bridges":     {routed("a", "br0", low), routed("b", "br1", high), "different links"},
		"a subnet within another":       {routed("a", "br0", low), routed("b", "br1", wide), "different links"},
		"one LAN through two masters":   {model.Pool{Link: "eth0", Ranges: model.Ranges{low}}, model.Pool{Link: "eth1", Ranges: model.Ranges{high}}, ""},
		"two IPv4 subnets on a bridge":  {routed("a", "br0", low), routed("b", "br0", other), "one IPv4 gateway"},
		"two IPv6 subnets on a bridge":  {routed("a", "br0", six), routed("b", "br0", otherSix), ""},
		"a family each on a bridge":     {routed("a", "br0", low), routed("b", "br0", six), ""},
		"a subnet added to the network": {routed("a", "br0", low), routed("a", "br0", low, other), ""},
		"two ptp networks":              {routed("a", "", low), routed("b", "", other), ""},
	} {
		a, b := model.Network{Name: "a", Pools: []model.Pool{c.a}}, model.Network{Name: "b", Pools: []model.Pool{c.b}}
		refuses(t, name, desired.Clash(a, b), cnierr.Config, c.want)
		refuses(t, name+", reversed", desired.Clash(b, a), cnierr.Config, c.want)
	}
}

func TestCheckPools(t *testing.T) {
	web, moved := apps.attach("web", 2), apps.with(func(c *conflist) { c.link = 1 })
	const running = "network apps has running containers"
	for name, c := range map[string]struct {
		n    conflist
		rec  *model.Attachment
		self model.Key
		want string
	}{
		"a running container":        {batch, web, "", running},
		"an ADD under way":           {batch, apps.intent("web"), "", running},
		"a dead container":           {batch, web.In(model.Dead), "", ""},
		"one being removed":          {batch, web.In(model.Removing), "", ""},
		"the caller's own record":    {batch, web, web.Key(), ""},
		"the same network":           {apps, web, "", ""},
		"an edit to another bridge":  {moved, web, "", running},
		"the copy counts, not files": {apps, moved.attach("web", 2), "", running},
	} {
		refuses(t, name, ledgerOf([]conflist{apps}, c.rec).CheckPools(c.n.network(), c.self), cnierr.Config, c.want)
	}
}

func TestCheckAccess(t *testing.T) {
	under := func(c conflist, access model.Access) conflist { return c.with(func(c *conflist) { c.access = access }) }
	closed, web := under(apps, published), apps.attach("web", 2)
	moved := batch.with(func(c *conflist) { c.link, c.subnet = 1, 2 })
	const differ = "networks batch and apps share 10.1.0.0/24"
	for name, c := range map[string]struct {
		ledger desired.Snapshot
		n      conflist
		want   string
	}{
		"the same access":              {ledgerOf([]conflist{closed}, web), under(batch, published), ""},
		"it would open the other":      {ledgerOf([]conflist{closed}, web), batch, differ},
		"it would close the other":     {ledgerOf([]conflist{apps}, web), under(batch, published), differ},
		"open beside unset":            {ledgerOf([]conflist{apps}, web), under(batch, model.Access{Ingress: model.IngressOpen}), ""},
		"another allowFrom":            {ledgerOf([]conflist{under(apps, model.Access{AllowFrom: office})}, web), under(batch, model.Access{AllowFrom: partners}), differ},
		"the other's file is lost":     {ledgerOf(nil, closed.attach("web", 2)), batch, differ},
		"the other has only a dead":    {ledgerOf([]conflist{closed}, web.In(model.Dead)), batch, ""},
		"a network's own edit":         {ledgerOf([]conflist{closed}, web), apps, ""},
		"its own subnet":               {ledgerOf([]conflist{closed}, web), moved, ""},
		"an earlier container is left": {ledgerOf([]conflist{closed}, web, batch.attach("job", 3)), moved, differ},
	} {
		refuses(t, name, c.ledger.CheckAccess(c.n.network()), cnierr.Config, c.want)
	}
}

func TestCheckAddrs(t *testing.T) {
	dual := apps.with(func(c *conflist) { c.dualStack = true })
	web, onlySix := dual.attach("web", 2), dual.attach("old", 2)
	onlySix.Interfaces[0].Addrs = onlySix.Interfaces[0].Addrs[1:]
	for name, c := range map[string]struct {
		other *model.Attachment
		want  string
	}{
		"a running container":  {apps.attach("old", 2), "10.1.0.2 belongs to container old on network apps"},
		"in the second family": {onlySix, "fd00:1::2 belongs to container old"},
		"another address":      {dual.attach("old", 3), ""},
		"a dead container":     {apps.attach("old", 2).In(model.Dead), ""},
		"one being removed":    {apps.attach("old", 2).In(model.Removing), ""},
		"another network":      {batch.attach("old", 2), ""},
		"its own record":       {web, ""},
	} {
		err := ledgerOf(nil, c.other).CheckAddrs(web)
		refuses(t, name, err, cnierr.AddressTaken, c.want)
		if err != nil && !errors.Is(err, desired.ErrDuplicate) {
			t.Errorf("%s: %v is no ErrDuplicate", name, err)
		}
	}
}

func TestRivals(t *testing.T) {
	at := func(hostIP string) portmap.Mapping {
		m := tcp(8080)
		m.HostIP = netip.MustParseAddr(hostIP)
		return m
	}
	dual := apps.with(func(c *conflist) { c.dualStack = true })
	const old = " container old on network apps}]"
	for name, c := range map[string]struct {
		wanted portmap.Mapping
		other  *model.Attachment
		want   string
	}{
		"the same port":              {tcp(8080), apps.attach("old", 2, tcp(80), tcp(8080)), "[{8080/tcp" + old},
		"an ADD under way":           {tcp(8080), apps.intent("old", tcp(8080)), "[{8080/tcp" + old},
		"a phase not asked for":      {tcp(8080), apps.attach("old", 2, tcp(8080)).In(model.Dead), "[]"},
		"its own record":             {tcp(8080), apps.attach("web", 2, tcp(8080)), "[]"},
		"another port":               {tcp(8080), apps.attach("old", 2, tcp(8081)), "[]"},
		"another protocol":           {portmap.Mapping{Protocol: portmap.UDP, HostPort: 8080}, apps.attach("old", 2, tcp(8080)), "[]"},
		"an address within all":      {at("192.0.2.1"), apps.attach("old", 2, tcp(8080)), "[{192.0.2.1:8080/tcp" + old},
		"two addresses":              {at("192.0.2.1"), apps.attach("old", 2, at("192.0.2.2")), "[]"},
		"a family that both serve":   {at("::"), dual.attach("old", 2, tcp(8080)), "[{[::]:8080/tcp" + old},
		"a family that only one has": {at("::"), apps.attach("old", 2, tcp(8080)), "[]"},
	} {
		rivals := ledgerOf(nil, c.other).Rivals(dual.attach("web", 3, tcp(9000), c.wanted), model.Adding, model.Attached)
		if got := fmt.Sprint(rivals); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
