package spec

import (
	"github.com/tailscale/hujson"
)

// Limits on a policy file, which keep its change within one kernel transaction.
const (
	MaxSize  = 1 << 20
	MaxRules = 1000
	// MaxItems counts the entries, and the items of their lists, in the whole file.
	MaxItems = 4000
	// MaxSelectors counts those that differ, and the entries that have domains. Each is a set, which
	// the kernel finds by going through them all.
	MaxSelectors = 1200
	maxName      = 256
)

// Parse validates the text of a policy file. Its error is an *Error.
func Parse(text string) (*Policy, error) {
	root, err := parseJSON(text)
	if err != nil {
		return nil, err
	}
	r := &parser{reader: reader{text: text}, names: map[string]bool{}, selectors: map[Selector]bool{}}
	p := r.policy(root)
	if r.err != nil {
		return nil, r.err
	}
	return p, nil
}

// parser builds a Policy. It has seen these names of rules and selectors, and so many items.
type parser struct {
	reader
	names     map[string]bool
	selectors map[Selector]bool
	items     int
	// withDomains counts the entries that have any.
	withDomains int
}

func (r *parser) policy(root *hujson.Value) *Policy {
	f := r.object(root, "the policy", "version", "mode", "isolateNamespaces", "unidentified", "mayRunOutside", "rules")
	if version := f.get("version"); version == nil {
		r.failf(root, `"version" is missing; add "version": 1`)
	} else if number, _ := version.Value.(hujson.Literal); string(number) != "1" {
		r.failf(version, `this release reads only "version": 1, without quotes`)
	}
	p := &Policy{
		Audit:             r.chooses(f.get("mode"), "mode", Enforce, Audit),
		IsolateNamespaces: r.bool(f.get("isolateNamespaces"), "isolateNamespaces"),
		AllowUnidentified: r.chooses(f.get("unidentified"), "unidentified", "refuse", "allow"),
	}
	r.each(f.get("mayRunOutside"), "mayRunOutside", func(v *hujson.Value) {
		p.MayRunOutside = append(p.MayRunOutside, r.selector(v, r.object(v, "a selector", "namespace", "job", "group")))
	})
	rules := r.list(f.get("rules"), "rules")
	if len(rules) > MaxRules {
		r.failf(&rules[MaxRules], "the file exceeds the limit of %d rules; join some with wildcards", MaxRules)
	}
	for i := 0; i < len(rules) && r.err == nil; i++ {
		rule, audited := r.rule(&rules[i])
		if audited {
			p.Audited = append(p.Audited, rule)
		} else {
			p.Rules = append(p.Rules, rule)
		}
	}
	return p
}

func (r *parser) rule(v *hujson.Value) (rule Rule, audited bool) {
	f := r.object(v, "a rule", "name", "mode", "select", "ingress", "egress")
	rule = Rule{Name: r.string(f.get("name"), "name"), Offset: Offset(v.StartOffset), End: Offset(v.EndOffset)}
	audited = r.chooses(f.get("mode"), "mode", Enforce, Audit)
	rule.saysEnforce = f.get("mode") != nil && !audited
	if rule.Name != "" && r.names[rule.Name] {
		r.failf(f.get("name"), "another rule is named %.60q; give each its own name", rule.Name)
	}
	r.names[rule.Name] = true
	if selector := f.get("select"); selector == nil {
		r.failf(v, `the rule has no "select"; add one, such as {"namespace": "*"} for every job`)
	} else {
		rule.Select = r.selector(selector, r.object(selector, `"select"`, "namespace", "job", "group"))
	}
	for _, d := range Directions() {
		if list := f.get(d.String()); list != nil {
			rule.Entries[d] = []Entry{}
			r.each(list, d.String(), func(v *hujson.Value) { rule.Entries[d] = append(rule.Entries[d], r.entry(v, d)) })
		}
	}
	return rule, audited
}

// each goes through a list whose items count towards MaxItems.
func (r *parser) each(v *hujson.Value, key string, visit func(*hujson.Value)) {
	items := r.list(v, key)
	for i := 0; i < len(items) && r.err == nil; i++ {
		r.items++
		if r.items > MaxItems {
			r.failf(&items[i], "the file exceeds the limit of %d entries, peers, exceptions and ports; "+
				"join some with wildcards and ranges", MaxItems)
		}
		visit(&items[i])
	}
}

func (r *parser) selector(v *hujson.Value, f fields) Selector {
	if f.get("namespace") == nil {
		r.failf(v, `the selector has no "namespace"; name one, or write "*" for all`)
	}
	s := Selector{r.string(f.get("namespace"), "namespace"), r.string(f.get("job"), "job"), r.string(f.get("group"), "group")}
	r.selectors[s] = true
	r.checkSets(v)
	return s
}

func (r *parser) checkSets(v *hujson.Value) {
	if len(r.selectors)+r.withDomains > MaxSelectors {
		r.failf(v, "the file exceeds the limit of %d different selectors and entries with domains; join some with wildcards", MaxSelectors)
	}
}

func (r *parser) entry(v *hujson.Value, d Direction) Entry {
	peers := [...]string{"from", "to"}[d]
	f := r.object(v, [...]string{"an ingress entry", "an egress entry"}[d], peers, "ports")
	entry := Entry{Offset: Offset(v.StartOffset)}
	if f.get(peers) == nil {
		entry.Peers = []Peer{{Kind: AnyPeer}}
	}
	r.each(f.get(peers), peers, func(v *hujson.Value) { entry.Peers = append(entry.Peers, r.peer(v, d)) })
	if len(entry.Domains()) > 0 {
		r.withDomains++
		r.checkSets(v)
	}
	if f.get("ports") == nil {
		entry.Ports = AllPorts()
	}
	r.each(f.get("ports"), "ports", func(v *hujson.Value) { entry.Ports = append(entry.Ports, r.ports(v)...) })
	entry.Ports = entry.Ports.union(nil) // That sorts the ranges and joins them.
	return entry
}

func (r *parser) ports(v *hujson.Value) Ports {
	number, _ := v.Value.(hujson.Literal)
	text := string(number)
	if v.Value.Kind() != '0' {
		text = r.string(v, "ports")
	}
	ports, err := ParsePorts(text)
	if err != nil {
		r.failf(v, `%.60q %v; write it like "53", "443/tcp" or "8000-8099/udp"`, text, err)
	}
	return ports
}
