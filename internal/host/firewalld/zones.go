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

// bindingsOf returns a member's binding at run time and then, unless it is one container's
// address, its permanent one.
func bindingsOf(m model.ZoneMember) []binding {
	now := binding{running, m.Zone, source, m.Prefix.String()}
	if m.By == model.ByLink {
		now = binding{running, m.Zone, link, m.Link}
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
	z := zones{bus: r.bus, known: map[binding]string{}}
	if len(wanted)+len(want.Departed)+len(r.owned.Bindings) > 0 {
		z.active = ask[map[string]map[string][]string](r.bus, mainPath, "zone.getActiveZones")
	}
	r.removeUnwanted(z, wanted)
	for _, m := range want.Departed {
		b := bindingsOf(m)[0]
		if z.of(b) == b.Zone {
			r.change(b.describe("is no longer needed in"), func() error { return r.edit("remove", b) })
		}
	}
	for _, m := range want.Members {
		r.addMissing(z, m)
	}
}

// removeUnwanted removes the bindings that we own, and that neither are wanted nor may serve
// a container whose record is lost.
func (r *run) removeUnwanted(z zones, wanted []binding) {
	for _, b := range slices.Clone(r.owned.Bindings) {
		if z.of(b.binding) != b.Zone {
			// The operator has moved or removed it, so it is no longer ours.
			if r.mayWrite() {
				r.refused = errors.Join(r.refused, r.disown(b))
			}
			continue
		}
		if slices.Contains(wanted, b.binding) {
			continue
		}
		if b.Serves.IsSingleIP() || !r.Unrecorded.MayUse(b.Serves) {
			r.change(b.describe("is no longer needed in"), func() error { return r.unbind(b) })
			z.set(b.binding, "")
		}
	}
}

func (r *run) addMissing(z zones, m model.ZoneMember) {
	if z.placedElsewhere(m) {
		return
	}
	for _, b := range bindingsOf(m) {
		if z.of(b) == "" {
			r.change(b.describe("is missing from"), func() error { return r.bind(ownedBinding{b, m.Prefix}) })
			z.set(b, b.Zone)
		}
	}
}

func (r *run) bind(b ownedBinding) error {
	r.owned.Bindings = append(r.owned.Bindings, b)
	if err := r.owned.store(); err != nil {
		return err
	}
	return r.edit("add", b.binding)
}

func (r *run) unbind(b ownedBinding) error {
	if err := r.edit("remove", b.binding); err != nil {
		return err
	}
	return r.disown(b)
}

func (r *run) disown(b ownedBinding) error {
	r.owned.Bindings = slices.DeleteFunc(r.owned.Bindings, func(o ownedBinding) bool { return o == b })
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

// of returns the zone that has b's member in b's configuration, or "".
func (z zones) of(b binding) string {
	b.Zone = ""
	if zone, known := z.known[b]; known {
		return zone
	}
	if b.In == permanent {
		z.known[b] = ask[string](z.bus, configPath, "config.getZoneOf"+string(b.Kind), b.Name)
	} else {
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
			stem, wild := strings.CutSuffix(name, "+")
			if wild && stem != "" && strings.HasPrefix(b.Name, stem) {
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
