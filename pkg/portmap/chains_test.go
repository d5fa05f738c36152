package portmap_test

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"

	"nomad-bridge-cni/pkg/portmap"
)

var owner = portmap.Owner{Network: "nomad", ContainerID: "c1"}

func wantRules(t *testing.T, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("got:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestChainNamesAreThoseOfStockPlugins(t *testing.T) {
	wantRules(t, []string{owner.ChainName(""), owner.ChainName("DN-")}, "CNI-9a53eba6322c9a2a2fc08319", "CNI-DN-9a53eba6322c9a2a2fc08")
}

func TestHighestMarkBit(t *testing.T) {
	wantRules(t, []string{portmap.SharedRules(31)[1].Spec}, "-m mark --mark 0x80000000/0x80000000 -j MASQUERADE")
}

func TestJumpsHoldFifteenPortsEach(t *testing.T) {
	mappings := []portmap.Mapping{mapping(portmap.UDP, "", 53, 53)}
	for port := range uint16(16) {
		mappings = append(mappings, mapping(portmap.TCP, "", port+1, 80))
	}
	jump := func(protocol, ports string) string {
		return "-p " + protocol + ` -m comment --comment "dnat name: \"nomad\" id: \"c1\"" -m multiport --dports ` + ports + " -j CNI-DN-9a53eba6322c9a2a2fc08"
	}
	wantRules(t, owner.Jumps(mappings), jump("tcp", "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"), jump("tcp", "16"), jump("udp", "53"))
}

func TestLongCommentsAreCutToWhatIPTablesTakes(t *testing.T) {
	// Some of these lengths put the cut next to a quotation mark.
	for length := 108; length <= 200; length++ {
		long := portmap.Owner{Network: strings.Repeat("n", length), ContainerID: strings.Repeat("c", 128)}
		_, rest, _ := strings.Cut(long.Jumps([]portmap.Mapping{mapping(portmap.TCP, "", 1, 1)})[0], "--comment ")
		quoted, _, _ := strings.Cut(rest, " -m multiport")
		if comment, err := strconv.Unquote(quoted); err != nil || len(comment) != 255 {
			t.Fatalf("%s: %d bytes, %v", quoted, len(comment), err)
		}
	}
}

func TestChainRules(t *testing.T) {
	v4, v6 := netip.MustParsePrefix("10.0.0.2/24"), netip.MustParsePrefix("fd00::2/64")
	web := []portmap.Mapping{mapping(portmap.TCP, "", 8080, 80)}
	const match, mark = "-p tcp -m tcp --dport 8080", " -j CNI-HOSTPORT-SETMARK"
	const to4, to6 = match + " -j DNAT --to-destination 10.0.0.2:80", match + " -j DNAT --to-destination [fd00::2]:80"

	wantRules(t, portmap.ChainRules(web, v4, portmap.SNATHairpin), "-s 10.0.0.0/24 "+match+mark, "-s 127.0.0.1/32 "+match+mark, to4)
	wantRules(t, portmap.ChainRules(web, v6, portmap.SNATHairpin), "-s fd00::/64 "+match+mark, to6)
	wantRules(t, portmap.ChainRules(web, v4, portmap.SNATAll), match+mark, to4)

	bound := []portmap.Mapping{mapping(portmap.TCP, "2001:db8::1", 8080, 80), mapping(portmap.TCP, "0.0.0.0", 8080, 80)}
	wantRules(t, portmap.ChainRules(bound, v4, portmap.SNATNone), to4)
	wantRules(t, portmap.ChainRules(bound, v6, portmap.SNATNone), "-d 2001:db8::1/128 "+to6)
}
