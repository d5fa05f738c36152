package iptables

import (
	"fmt"
	"slices"
	"strings"
)

// Chain names a chain of a table.
type Chain struct{ Table, Name string }

func (c Chain) String() string { return c.Table + "/" + c.Name }

// Content is what a chain holds.
type Content struct {
	// Policy is ACCEPT or DROP for a built-in chain, and "-" otherwise. Only a
	// listing of the whole ruleset has it.
	Policy string
	// Rules are as iptables-save prints them after the chain's name.
	Rules []string
	// Unread means that a reading by name has left the chain's rules out.
	Unread bool
	// Sketch stands in for the rules of another program's chain in a reading by name. It
	// tells only where each rule leads, and whether that depends on the packet.
	Sketch []string
	// Jumps counts the rules that lead to a sketched chain, since they may not have been read.
	Jumps int
}

// sketched returns the rules, or else their sketches.
func (c Content) sketched() []string {
	if c.Sketch != nil {
		return c.Sketch
	}
	return c.Rules
}

// Listing is one family's ruleset. A chain without a name marks its table as illegible.
type Listing map[Chain]Content

// Parse reads the output of iptables-save, and skips lines of other kinds.
func Parse(saved string) Listing {
	listing := Listing{}
	table := ""
	for line := range strings.Lines(saved) {
		line = strings.TrimRight(line, " \r\n")
		switch {
		case strings.HasPrefix(line, "*"):
			table = line[1:]
		case strings.HasPrefix(line, ":"):
			name, rest, _ := strings.Cut(line[1:], " ")
			policy, _, _ := strings.Cut(rest, " ")
			listing[Chain{table, name}] = Content{Policy: policy}
		case strings.HasPrefix(line, "# Table `"):
			if name, _, found := strings.Cut(line[len("# Table `"):], "' is incompatible"); found {
				listing[Chain{Table: name}] = Content{}
			}
		case strings.HasPrefix(line, "-A "):
			name, spec, _ := strings.Cut(line[3:], " ")
			content := listing[Chain{table, name}]
			content.Rules = append(content.Rules, spec)
			listing[Chain{table, name}] = content
		}
	}
	return listing
}

// Illegible reports whether iptables-nft has left a table out, because another
// program wrote native nftables rules in it. Such a table can still be written,
// but every rule would seem to be missing, and be added again.
func (l Listing) Illegible(table string) bool { return l.has(Chain{Table: table}) }

// Fault returns why the iptables backend cannot work with this ruleset, or nil.
// It can do without the accepts in the filter table, unless that table drops.
func (l Listing) Fault() error {
	for _, table := range []string{"nat", "mangle"} {
		if l.Illegible(table) {
			return fmt.Errorf(`table %s has native nftables rules that iptables cannot read; `+
				`move them to a table with another name, or set "backend": "nftables"`, table)
		}
	}
	return nil
}

func (l Listing) has(c Chain) bool {
	_, ok := l[c]
	return ok
}

func (l Listing) count(c Chain, spec string) (n int) {
	for _, rule := range l[c].Rules {
		if rule == spec {
			n++
		}
	}
	return n
}

// callers returns the names of the chains that jump to c, sorted.
func (l Listing) callers(c Chain) (names []string) {
	jumpsHere := func(spec string) bool { return target(spec) == c.Name }
	for chain, content := range l {
		if chain.Table == c.Table && slices.ContainsFunc(content.sketched(), jumpsHere) {
			names = append(names, chain.Name)
		}
	}
	slices.Sort(names)
	return names
}

// Args is a rule as command-line arguments.
type Args []string

// Split undoes the quoting of iptables-save.
func Split(spec string) Args {
	var args Args
	var word []byte
	inWord, quoted := false, false
	for i := 0; i < len(spec); i++ {
		switch c := spec[i]; {
		case c == '\\' && quoted && i+1 < len(spec):
			i++
			word = append(word, spec[i])
		case c == '"':
			inWord = true
			quoted = !quoted
		case c == ' ' && !quoted:
			if inWord {
				args = append(args, string(word))
			}
			word = word[:0]
			inWord = false
		default:
			word = append(word, c)
			inWord = true
		}
	}
	if inWord {
		args = append(args, string(word))
	}
	return args
}

var commentEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `'`, `\'`)

// commentSpec spells a comment of several words as iptables-save does.
func commentSpec(text string) string {
	return `-m comment --comment "` + commentEscaper.Replace(text) + `"`
}

// Value returns the argument of an option, or "" if it is absent or negated.
func (a Args) Value(option string) string {
	i := slices.Index(a, option)
	negated := i > 0 && a[i-1] == "!"
	if i < 0 || i+1 == len(a) || negated {
		return ""
	}
	return a[i+1]
}

// target returns the chain that a rule with no target options jumps to.
func target(spec string) string {
	i := strings.LastIndexByte(spec, ' ')
	if i < 0 || !strings.HasSuffix(spec[:i], "-j") {
		return ""
	}
	return spec[i+1:]
}
