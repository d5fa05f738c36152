package iptables

import (
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// stockRules is iptables-save after the stock bridge, firewall and portmap
// plugins had attached stockContainer.
func stockRules(tb testing.TB) string {
	tb.Helper()
	data, err := os.ReadFile("testdata/stock.rules")
	if err != nil {
		tb.Fatal(err)
	}
	return string(data)
}

var stockContainer = model.PortSet{
	Owner: portmap.Owner{Network: "nomad", ContainerID: "c1"}, Backend: model.IPTables, SNAT: portmap.SNATHairpin,
	Targets: []netip.Prefix{netip.MustParsePrefix("172.26.64.2/20")},
	Mappings: []portmap.Mapping{
		{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80},
		{Protocol: portmap.UDP, HostIP: netip.MustParseAddr("192.0.2.10"), HostPort: 5353, ContainerPort: 53},
	},
}

func TestOurRulesAreStockRulesToTheLetter(t *testing.T) {
	have := Parse(stockRules(t))
	for _, rule := range portmap.SharedRules(portmap.DefaultMarkBit) {
		if have.count(Chain{"nat", rule.Chain}, rule.Spec) != 1 {
			t.Errorf("stock has no %+v", rule)
		}
	}
	var s script
	diffPorts(&s, have, firewall.Target{Rules: model.Rules{PortSets: []model.PortSet{stockContainer}}}, model.IPv4)
	if s.String() != "" {
		t.Errorf("a stock container would be rewritten:\n%s", &s)
	}
}

func TestStockContainerIsReadFromItsRules(t *testing.T) {
	var s script
	diffPorts(&s, Parse(stockRules(t)), firewall.Target{}, model.IPv4)
	const want = "[{{nomad c1} [172.26.64.2] [0.0.0.0:8080/tcp 192.0.2.10:5353/udp]}]"
	if got := fmt.Sprint(s.Stock); got != want || s.String() != "" {
		t.Errorf("got %s, want %s and no change:\n%s", got, want, &s)
	}
}

func TestParseKeepsTablesApart(t *testing.T) {
	have := Parse("# a comment\r\n*filter\n:OUTPUT DROP [1:2]\n:MINE - [0:0]\nCOMMIT\n*nat\n:OUTPUT ACCEPT [0:0]\n-A OUTPUT -j A \n-A OUTPUT\nCOMMIT")
	want := Listing{
		{"filter", "MINE"}: {Policy: "-"}, {"filter", "OUTPUT"}: {Policy: "DROP"},
		{"nat", "OUTPUT"}: {Policy: "ACCEPT", Rules: []string{"-j A", ""}},
	}
	if !reflect.DeepEqual(have, want) {
		t.Errorf("got %#v", have)
	}
}

func TestSplitAndValue(t *testing.T) {
	args := Split(`! -d 10.0.0.0/8  -s ::1/128 --comment "a \"b\" \\ -j DROP" --log-prefix "" -j`)
	if want := (Args{"!", "-d", "10.0.0.0/8", "-s", "::1/128", "--comment", `a "b" \ -j DROP`, "--log-prefix", "", "-j"}); !slices.Equal(args, want) {
		t.Errorf("got %q", args)
	}
	for option, want := range map[string]string{"-s": "::1/128", "-d": "", "-j": "", "-p": ""} {
		if got := args.Value(option); got != want {
			t.Errorf("%s: got %q, want %q", option, got, want)
		}
	}
}

func FuzzSplitUndoesQuoting(f *testing.F) {
	f.Add(`name: "a" id: "b\"`, "")
	f.Add("it's -j DROP", `\`)
	f.Fuzz(func(t *testing.T, a, b string) {
		escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, `'`, `\'`).Replace
		if got := Split(`"` + escape(a) + `" -m "` + escape(b) + `"`); !slices.Equal(got, Args{a, "-m", b}) {
			t.Errorf("got %q", got)
		}
	})
}

// Any program may have written the listing. Whatever it holds, a removal must
// touch nothing but that container's own rules.
func FuzzListing(f *testing.F) {
	f.Add(stockRules(f))
	f.Add("*nat\n-A CNI-HOSTPORT-DNAT --comment \"unfinished\\\n:\n-A \n*")
	f.Fuzz(func(t *testing.T, saved string) {
		have, owner := Parse(saved), stockContainer.Owner
		diffPorts(&script{}, have, firewall.Target{Rules: model.Rules{PortSets: []model.PortSet{stockContainer}}}, model.IPv4)

		var s script
		addr := stockContainer.Targets[0].Addr()
		removeContainers(&s, have, []model.Removal{{Owner: owner, Stock: true, Addrs: []netip.Addr{addr}}}, nil)
		own := []string{"*nat", "*filter", "COMMIT", owner.ChainName(""), owner.ChainName("DN-"), " " + addr.String() + "/32 "}
		for line := range strings.Lines(s.String()) {
			if line != "\n" && !slices.ContainsFunc(own, func(text string) bool { return strings.Contains(line, text) }) {
				t.Errorf("the removal would run %q", line)
			}
		}
	})
}
