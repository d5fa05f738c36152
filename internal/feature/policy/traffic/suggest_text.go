package traffic

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

// Nomad picks a dynamic port from this range, unless its clients are told otherwise.
const firstDynamicPort, lastDynamicPort = 20000, 32000

// quote writes a JSON string. Go and JSON agree on text that is printable, and a selector has no other.
func quote(text string) string { return strconv.Quote(text) }

func selectorText(s spec.Selector) string {
	text := `{"namespace": ` + quote(s.Namespace)
	if s.Job != "" {
		text += `, "job": ` + quote(s.Job)
	}
	if s.Group != "" {
		text += `, "group": ` + quote(s.Group)
	}
	return text + "}"
}

// text writes the policy. The same flows always give the same text, so that two suggestions can be compared.
func (d *draft) text() string {
	kept := d.keptRules()
	lines := []string{"{", `  "version": 1,`}
	// A suggestion for a part of the jobs, or for a trial, must not begin to drop what the rest of the file forbids.
	if d.InForce.Audit && (len(kept) > 0 || d.Namespace != "" || d.Audit) {
		lines = append(lines, `  "mode": "audit",`)
	}
	lines = append(lines, settingsOf(d.InForce)...)
	lines = append(lines, `  "rules": [`)

	names := map[string]bool{}
	for _, rule := range kept {
		names[rule.Name] = true
		lines = append(lines, "    "+d.Text[rule.Offset:rule.End]+",", "")
	}
	// A rule goes without a name that another has, as it may if a job's ID has a slash.
	keysOf := func(name string, s spec.Selector) (keys []string) {
		if !names[name] && spec.IsPlainName(name) {
			names[name] = true
			keys = append(keys, `"name": `+quote(name))
		}
		if d.Audit {
			keys = append(keys, `"mode": "audit"`)
		}
		return append(keys, `"select": `+selectorText(s))
	}
	closing := keysOf(strings.TrimSpace(d.Namespace+" closed by default"), spec.Selector{Namespace: cmp.Or(d.Namespace, "*")})
	lines = append(lines,
		`    // What no other rule lists is closed, for new jobs too.`,
		`    {`+strings.Join(closing, ", ")+`, "ingress": [], "egress": []},`)

	inOrder := func(a, b spec.Selector) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Job, b.Job), cmp.Compare(a.Group, b.Group))
	}
	for _, s := range slices.SortedFunc(maps.Keys(d.rules), inOrder) {
		keys := keysOf(strings.TrimSuffix(s.Namespace+"/"+s.Job+"/"+s.Group, "/"), s)
		for _, direction := range spec.Directions() {
			if peers := d.rules[s][direction]; len(peers) > 0 {
				keys = append(keys, quote(direction.String())+": [\n"+entriesText(peers, direction)+"     ]")
			}
		}
		lines = append(lines, "", "    {"+strings.Join(keys, ",\n     ")+"},")
	}
	lines = append(lines, "  ],")
	for _, flow := range d.closed {
		lines = append(lines, "  // Seen, and left closed: "+flow+".")
	}
	return strings.Join(append(lines, "}"), "\n")
}

// keptRules returns those in force that the suggestion does not replace, in their order.
func (d *draft) keptRules() []spec.Rule {
	kept := slices.DeleteFunc(d.InForce.AllRules(), func(r spec.Rule) bool { return d.Namespace == "" || r.Select.Namespace == d.Namespace })
	slices.SortFunc(kept, func(a, b spec.Rule) int { return cmp.Compare(a.Offset, b.Offset) })
	return kept
}

func settingsOf(p *spec.Policy) (lines []string) {
	if p.IsolateNamespaces {
		lines = append(lines, `  "isolateNamespaces": true,`)
	}
	if p.AllowUnidentified {
		lines = append(lines, `  "unidentified": "allow",`)
	}
	var outside []string
	for _, s := range p.MayRunOutside {
		outside = append(outside, selectorText(s))
	}
	if len(outside) > 0 {
		lines = append(lines, `  "mayRunOutside": [`+strings.Join(outside, ", ")+`],`)
	}
	return lines
}

// entriesText writes one entry for all the peers that have the same ports.
func entriesText(portsByPeer map[string][]spec.Port, direction spec.Direction) string {
	const indent = "       "
	var lists []string
	peersByList := map[string][]string{}
	for _, peer := range slices.Sorted(maps.Keys(portsByPeer)) {
		list := portsText(portsByPeer[peer])
		if peersByList[list] == nil {
			lists = append(lists, list)
		}
		peersByList[list] = append(peersByList[list], peer)
	}

	var text strings.Builder
	start := indent + "{" + quote([...]string{"from", "to"}[direction]) + ": ["
	for _, list := range lists {
		peers := peersByList[list]
		if slices.ContainsFunc(portsByPeer[peers[0]], mayBeDynamic) {
			fmt.Fprintf(&text, "%s// If Nomad picks the port anew for each allocation, give it a fixed \"to\" in the job, or list \"%d-%d\".\n",
				indent, firstDynamicPort, lastDynamicPort)
		}
		below := ",\n" + strings.Repeat(" ", len(start))
		fmt.Fprintf(&text, "%s%s], \"ports\": [%s]},\n", start, strings.Join(peers, below), list)
	}
	return text.String()
}

func mayBeDynamic(p spec.Port) bool {
	return firstDynamicPort <= p.Number() && p.Number() <= lastDynamicPort
}

// portsText joins neighbours into ranges.
func portsText(ports []spec.Port) string {
	var ranges []spec.PortRange
	for _, port := range slices.Sorted(slices.Values(ports)) {
		if last := len(ranges) - 1; last >= 0 && port <= ranges[last].Last+1 {
			ranges[last].Last = port
		} else {
			ranges = append(ranges, spec.PortRange{First: port, Last: port})
		}
	}
	texts := make([]string, len(ranges))
	for i, r := range ranges {
		texts[i] = quote(r.String())
	}
	return strings.Join(texts, ", ")
}
