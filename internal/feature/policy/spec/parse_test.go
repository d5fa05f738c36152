package spec_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

func withRules(rules ...string) string {
	return `{"version": 1, "rules": [` + strings.Join(rules, ",") + `]}`
}

func withEgress(entry string) string {
	return withRules(`{"select": {"namespace": "a"}, "egress": [` + entry + `]}`)
}

// In each text, ^ marks where the fault is.
func TestFaultsAreLocatedAndExplained(t *testing.T) {
	const rule = `{"select": {"namespace": "a"}, "egress": []}`
	var peers strings.Builder
	for i := range spec.MaxSelectors - 1 {
		fmt.Fprintf(&peers, `{"namespace": "n%d"},`, i)
	}
	for _, c := range [][2]string{
		{"^ \n", "the file is empty"},
		{"^[]", "must be an object"},
		{"^{}", `"version" is missing`},
		{`{"version": ^2}`, `only "version": 1`},
		{`{"version": ^"1"}`, "without quotes"},
		{"{\"version\": 1\n  ^\"rules\": []}", "malformed JSON"},
		{"{\"version\": 1, // é\n\"rules\": [^", "malformed JSON"},
		{`{"version": 1 /* é */, ^“rules”: []}`, "malformed JSON"},
		{`{"version": 1} ^{}`, "malformed JSON"},
		{`{"version": 1, /* é */ ^"Rules": []}`, `did you mean "rules"?`},
		{`{"version": 1, ^"isolate_namespaces": true}`, `did you mean "isolateNamespaces"?`},
		{`{"version": 1, ^"comment": ""}`, `use one of "version", "mode"`},
		{`{"version": 1, "mode": "audit", ^"mode": "enforce"}`, "given twice"},
		{`{"version": 1, "mode": ^"audti"}`, `did you mean "audit"?`},
		{`{"version": 1, "unidentified": ^"deny"}`, `"refuse", "allow"`},
		{`{"version": 1, "isolateNamespaces": ^"true"}`, "true or false"},
		{`{"version": 1, "rules": ^{}}`, "must be a list"},
		{withRules(`^{"egress": []}`), `no "select"`},
		{withRules(`{^"selector": {}}`), `did you mean "select"?`},
		{withRules(`{"select": ^{"job": "db"}}`), `no "namespace"`},
		{withRules(`{"select": {"namespace": ^""}}`), "1 to 256 characters"},
		{withRules(`{"select": {"namespace": ^"prod "}}`), "a space"},
		{withRules(`{"select": {"namespace": ^"prod` + "\u200b" + `"}}`), "invisible"},
		{withRules(`{"select": {"namespace": "a", "job": ^"caf` + "\xe9" + `"}}`), "UTF-8"},
		{withRules(`{"select": {"namespace": "a", "job": ^null}}`), "takes text"},
		{withRules(`{"select": {"namespace": "a"}, "egress": ^null}`), "must be a list"},
		{withRules(`{"name": "x", "select": {"namespace": "a"}}`, `{"name": ^"x", "select": {"namespace": "a"}}`), "another rule is named"},
		{withEgress(`{^"from": []}`), `did you mean "to"?`},
		{withEgress(`{^"port": []}`), `did you mean "ports"?`},
		{withEgress(`{"ports": [^"0"]}`), "not a port"},
		{withEgress(`{"ports": [^"65536/tcp"]}`), "not a port"},
		{withEgress(`{"ports": [^"90-80"]}`), "rising range"},
		{withEgress(`{"ports": [^"tcp/80"]}`), `like "53", "443/tcp"`},
		{withEgress(`{"ports": [^"80/http"]}`), "other than tcp, udp or sctp"},
		{withEgress(`{"to": [^{}]}`), `no "namespace"`},
		{withEgress(`{"to": [^{"cidr": "10.0.0.0/8", "namespace": "a"}]}`), "a peer of its own"},
		{withEgress(`{"to": [^{"except": []}]}`), "a peer of its own"},
		{withEgress(`{"to": [{"host": ^false}]}`), "only be true"},
		{withEgress(`{"to": [{"cidr": ^"example.com"}]}`), "not a CIDR"},
		{withEgress(`{"to": [{"cidr": ^"10.1.2.3/16"}]}`), `write "10.1.0.0/16"`},
		{withEgress(`{"to": [{"cidr": "10.0.0.0/8", "except": [^"192.168.0.0/16"]}]}`), "not a part of"},
		{withEgress(`{"to": [^{"domain": "example.com", "namespace": "a"}]}`), "a peer of its own"},
		{withEgress(`{"to": [{^"domains": ["example.com"]}]}`), `did you mean "domain"?`},
		{withEgress(`{"to": [{"domain": ^["example.com"]}]}`), "takes text"},
		{withEgress(`{"to": [{"domain": ^"münchen.example"}]}`), "xn--"},
		{withEgress(`{"to": [{"domain": ^"192.0.2.1"}]}`), `give it as a "cidr"`},
		{withEgress(`{"to": [{"domain": ^"2001:db8::/32"}]}`), `give it as a "cidr"`},
		{withEgress(`{"to": [{"domain": ^"https://example.com"}]}`), "leave out the scheme"},
		{withEgress(`{"to": [{"domain": ^"example.com:443"}]}`), `the port in "ports"`},
		{withEgress(`{"to": [{"domain": ^"*"}]}`), "is every name"},
		{withEgress(`{"to": [{"domain": ^"*example.com"}]}`), "whole first label"},
		{withEgress(`{"to": [{"domain": ^"*.*.example.com"}]}`), "whole first label"},
		{withEgress(`{"to": [{"domain": ^".example.com"}]}`), `write "*.example.com"`},
		{withEgress(`{"to": [{"domain": ^"."}]}`), "between its dots"},
		{withEgress(`{"to": [{"domain": ^"example..com"}]}`), "between its dots"},
		{withEgress(`{"to": [{"domain": ^"` + strings.Repeat("a", 64) + `.com"}]}`), "1 to 63 characters"},
		{withEgress(`{"to": [{"domain": ^"` + strings.Repeat("a.", 127) + `a"}]}`), "253 characters"},
		{withEgress(`{"to": [{"domain": ^"a.example,b.example"}]}`), "write one name"},
		{withRules(`{"select": {"namespace": "a"}, "ingress": [{"from": [{"domain": ^"example.com"}]}]}`), `only be in the "to"`},
		{withEgress(`{"to": [` + peers.String() + `]}, ^{"to": [{"domain": "example.com"}]}`), "entries with domains"},
		{"^" + strings.Repeat(" ", spec.MaxSize) + "{}", "1024 KiB"},
		{"^" + strings.Repeat("[", spec.MaxSize), "lists and objects"},
		{withRules(strings.Repeat(rule+",", spec.MaxRules) + "^" + rule), "1000 rules"},
		{withEgress(`{"to": [` + peers.String() + `^{"namespace": "last"}]}`), "different selectors"},
		{withEgress(`{"ports": [` + strings.Repeat(`"1",`, spec.MaxItems-1) + `^"1"]}`), fmt.Sprint(spec.MaxItems, " entries")},
	} {
		text := strings.Replace(c[0], "^", "", 1)
		line, column := spec.Offset(strings.Index(c[0], "^")).In(text)
		_, err := spec.Parse(text)
		if fault, ok := errors.AsType[*spec.Error](err); !ok || fault.Line != line || fault.Column != column || !strings.Contains(fault.Message, c[1]) {
			t.Errorf("%.100s: got %v, want line %d, column %d: %s", c[0], err, line, column, c[1])
		}
	}
}

func TestWarnings(t *testing.T) {
	text := withRules(`{"select": {"namespace": "a"}}`, "\n"+`{"select": {"namespace": "b"}, "ingress": [{"from": []}, {"from": [{"namespace": "c"}]}]}`) + "// no newline"
	p := parse(t, text)
	got := fmt.Sprint(p.Warnings(text), p.Unmatched(text, jobs("a/x", "b/x"), "on this node"))
	for _, want := range []string{"line 1, column 26: the rule has neither", "line 2, column 44: the entry has an empty list", `matches namespace "c"]`} {
		if !strings.Contains(got, want) || strings.Count(got, "line ") != 3 {
			t.Errorf("got %s, want three, with %q", got, want)
		}
	}
}

func TestThePageShowsTheExamples(t *testing.T) {
	policy, err := os.ReadFile("../../../../docs/policy.md")
	tenants, tenantsErr := os.ReadFile("../../../../docs/tenants.md")
	page := slices.Concat(policy, tenants)
	files, _ := filepath.Glob("../../../../policy/*.json")
	if err = errors.Join(err, tenantsErr); err != nil || len(files) != 4 {
		t.Fatal(files, err)
	}
	for _, file := range files {
		if text, err := os.ReadFile(file); err != nil || !bytes.Contains(page, text) {
			t.Errorf("the docs do not have %s as it is: %v", file, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(withEgress(`{"to": [{"cidr": "::/0", "except": ["fd00::/8"]}, {"host": true}, {"namespace": "*"}, {"domain": "*.a.B."}], "ports": [53, "1-9/SCTP"]}, {},`))
	f.Fuzz(func(t *testing.T, text string) {
		p, err := spec.Parse(text)
		if fault, located := errors.AsType[*spec.Error](err); located && fault.Line > 0 && fault.Column > 0 {
			return
		} else if err != nil {
			t.Fatalf("a fault without a place: %v", err)
		}
		if gains := p.Gains(p, jobs("a/x", "b/y"), both); len(gains) > 0 {
			t.Errorf("a policy gains %v over itself", gains)
		}
	})
}
