package nfttest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/linux/nft"
)

// Expect fails the test unless got has the lines of want. Indentation and empty lines do not count.
func Expect(t testing.TB, got, want string) {
	t.Helper()
	if !slices.Equal(lines(got), lines(want)) {
		t.Errorf("got:\n%s\n\nwant:\n%s", strings.Join(lines(got), "\n"), strings.Join(lines(want), "\n"))
	}
}

func lines(text string) (list []string) {
	for line := range strings.Lines(text) {
		if trimmed := strings.TrimSpace(line); trimmed != "" {
			list = append(list, trimmed)
		}
	}
	return list
}

func build(t testing.TB, table nft.Table) nft.Layout {
	t.Helper()
	layout, err := table.Design.Build()
	if err != nil {
		t.Fatal(err)
	}
	return layout
}

var hookNames = map[nftables.ChainHook]string{
	*nftables.ChainHookPrerouting:  "prerouting",
	*nftables.ChainHookInput:       "input",
	*nftables.ChainHookForward:     "forward",
	*nftables.ChainHookOutput:      "output",
	*nftables.ChainHookPostrouting: "postrouting",
}

// Chains prints the chains of these names with their rules, or all chains if no name is given.
func Chains(t testing.TB, table nft.Table, names ...string) string {
	t.Helper()
	var text strings.Builder
	for _, chain := range build(t, table).Chains {
		if len(names) > 0 && !slices.Contains(names, chain.Name) {
			continue
		}
		fmt.Fprintf(&text, "chain %s", chain.Name)
		if hook := chain.Hook; hook != nil {
			fmt.Fprintf(&text, ": %s at %s %d", hook.Type, hookNames[hook.At], hook.Priority)
		}
		for _, rule := range chain.Rules {
			fmt.Fprintf(&text, "\n\t%s", spell(rule.Exprs))
		}
		text.WriteString("\n")
	}
	return text.String()
}

// Elements prints each element on a line. It fails the test if one does not fit a set of the table.
func Elements(t testing.TB, table nft.Table) string {
	t.Helper()
	sets := build(t, table).Sets
	var text strings.Builder
	for _, e := range table.Elements {
		at := slices.IndexFunc(sets, func(s *nft.Set) bool { return s.Name == e.Set })
		fits := at >= 0 && len(e.Key) == int(sets[at].Key.Bytes) && len(e.Value) == int(sets[at].Value.Bytes)
		if !fits {
			t.Fatalf("no set of table %s can hold %q", table.Name, e)
		}
		fmt.Fprintf(&text, "%s: %s", e.Set, spellParts(sets[at].Key, []byte(e.Key)))
		if e.Value != "" {
			fmt.Fprintf(&text, " -> %s", spellParts(sets[at].Value, []byte(e.Value)))
		}
		if e.Owner != "" {
			fmt.Fprintf(&text, " (%s)", e.Owner)
		}
		text.WriteString("\n")
	}
	return text.String()
}

var formatsByType = map[string]format{
	nftables.TypeIPAddr.Name:      address,
	nftables.TypeIP6Addr.Name:     address,
	nftables.TypeIFName.Name:      linkName,
	nftables.TypeEtherAddr.Name:   mac,
	nftables.TypeInetProto.Name:   protocol,
	nftables.TypeInetService.Name: decimal,
	nftables.TypeClassID.Name:     hexadecimal,
}

func spellParts(kind nftables.SetDatatype, data []byte) string {
	var parts []string
	for _, part := range nftables.ConcatSetTypeElements(kind) {
		parts = append(parts, formatsByType[part.Name](data[:part.Bytes]))
		padded := int(part.Bytes+3) &^ 3
		data = data[min(padded, len(data)):]
	}
	return strings.Join(parts, " . ")
}
