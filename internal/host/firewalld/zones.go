package firewalld

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/godbus/dbus/v5"

	"nomad-bridge-cni/internal/model"
)

// kind is what a zone's member is, as firewalld's method names spell it.
type kind string

const (
	link   kind = "Interface"
	source kind = "Source"
)

// binding puts a link or a source in a zone, in one of the configurations.
type binding struct {
	In   configuration `json:"scope"`
	Zone string        `json:"zone"`
	Kind kind          `json:"kind"`
	Name string        `json:"name"`
}

func (b binding) describe(state string) string {
	return fmt.Sprintf("%s %s %s zone %s in firewalld's %s configuration", strings.ToLower(string(b.Kind)), b.Name, state, b.Zone, b.In)
}

func bindingsOf(m model.ZoneMember) []binding {
	now := binding{running, m.Zone, source, m.Prefix.String()}
	if m.By == model.ByLink {
		now.Kind, now.Name = link, m.Link
	}
	if m.By == model.ByAddress {
		return []binding{now}
	}
	return []binding{now, {permanent, now.Zone, now.Kind, now.Name}}
}

// syncBindings removes before it adds, since a member can be in only one zone.
func (r *run) syncBindings(want model.Zoning) {
	var wanted []binding
	for _, m := range want.Members {
		wanted = append(wanted, bindingsOf(m)...)
	}
	zones := zones{bus: r.bus, known: map[binding]string{}}
	if len(wanted)+len(want.Departed)+len(r.owned.Bindings) > 0 {
		zones.active = ask[map[string]map[string][]string](r.bus, mainPath, "zone.getActiveZones")
	}
	for _, c := range slices.Clone(r.owned.Bindings) {
		switch {
		case zones.of(c.binding) != c.Zone: // the operator has moved or removed it
			if r.err == nil && !r.DryRun {
				r.refused = errors.Join(r.refused, r.disown(c))
			}
		case !slices.Contains(wanted, c.binding) && (c.Serves.IsSingleIP() || r.Vacant(c.Serves)):
			r.change(c.describe("is no longer needed in"), func() error {
				if err := r.edit("remove", c.binding); err != nil {
					return err
				}
				return r.disown(c)
			})
			zones.set(c.binding, "")
		}
	}
	for _, m := range want.Departed {
		if b := bindingsOf(m)[0]; zones.of(b) == b.Zone {
			r.change(b.describe("is no longer needed in"), func() error { return r.edit("remove", b) })
		}
	}
	for _, m := range want.Members {
		if zones.placedElsewhere(m) {
			continue
		}
		for _, b := range bindingsOf(m) {
			if zones.of(b) == "" {
				r.change(b.describe("is missing from"), func() error { return r.bind(ownedBinding{b, m.Prefix}) })
				zones.set(b, b.Zone)
			}
		}
	}
}

func (r *run) bind(c ownedBinding) error {
	r.owned.Bindings = append(r.owned.Bindings, c)
	if err := r.owned.store(); err != nil {
		return err
	}
	return r.edit("add", c.binding)
}

func (r *run) disown(c ownedBinding) error {
	r.owned.Bindings = slices.DeleteFunc(r.owned.Bindings, func(o ownedBinding) bool { return o == c })
	return r.owned.store()
}

// edit adds or removes a binding.
func (r *run) edit(verb string, b binding) error {
	method := "zone." + verb + string(b.Kind)
	if b.In == running {
		return r.do(mainPath, method, b.Zone, b.Name)
	}
	var zone dbus.ObjectPath
	if err := r.try(callTime, configPath, "config.getZoneByName", b.Zone).Store(&zone); err != nil {
		return err
	}
	return r.do(zone, "config."+method, b.Name)
}

// zones tells which zone a link or source is in.
type zones struct {
	*bus
	// active lists the "interfaces" and "sources" of each zone at run time.
	active map[string]map[string][]string
	// known holds the answers so far, under bindings without their Zone.
	known map[binding]string
}

func (z zones) set(b binding, zone string) {
	b.Zone = ""
	z.known[b] = zone
}

// of returns the zone that has b's member in b's scope, or "".
func (z zones) of(b binding) string {
	b.Zone = ""
	if _, known := z.known[b]; !known && b.In == permanent {
		z.known[b] = ask[string](z.bus, configPath, "config.getZoneOf"+string(b.Kind), b.Name)
	} else if !known {
		z.known[b] = z.activeZoneOf(b)
	}
	return z.known[b]
}

func (z zones) activeZoneOf(b binding) (found string) {
	for zone, members := range z.active {
		for _, name := range members[strings.ToLower(string(b.Kind))+"s"] {
			if name == b.Name {
				return zone
			}
			// A link's name may end in a wildcard. By itself, that stands for the default zone.
			if stem, wild := strings.CutSuffix(name, "+"); wild && stem != "" && strings.HasPrefix(b.Name, stem) {
				found = max(found, zone)
			}
		}
	}
	return found
}

// placedElsewhere reports whether the operator has put a member, or its link, in some
// other zone. A source of ours would take precedence over that link's zone.
func (z zones) placedElsewhere(m model.ZoneMember) bool {
	places := bindingsOf(m)
	if m.By == model.BySubnet && m.Link != "" {
		m.By = model.ByLink
		places = append(places, bindingsOf(m)...)
	}
	return slices.ContainsFunc(places, func(b binding) bool { return z.of(b) != "" && z.of(b) != m.Zone })
}
