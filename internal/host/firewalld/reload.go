package firewalld

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/godbus/dbus/v5"
)

// objects names the methods for the zones, or the policies, of the runtime configuration.
type objects struct{ list, get, set string }

var objectKinds = []objects{
	{"zone.getZones", "zone.getZoneSettings2", "zone.setZoneSettings2"},
	{"policy.getPolicies", "policy.getPolicySettings", "policy.setPolicySettings"},
}

func (o objects) read(b *bus) map[string]settings {
	all := map[string]settings{}
	for _, name := range ask[[]string](b, mainPath, o.list) {
		all[name] = ask[settings](b, mainPath, o.get, name)
	}
	return all
}

// reload has firewalld load its permanent configuration. That discards whatever the
// operator and other programs have set at run time, so the zones, policies, ipsets and
// direct rules are then put back as they were.
func (b *bus) reload() error {
	var before []map[string]settings
	for _, kind := range objectKinds {
		before = append(before, kind.read(b))
	}
	entries := b.ipsetEntries()
	direct := b.directItems()
	err := b.try(reloadTime, mainPath, "reload").Err
	if err != nil {
		return err
	}
	err = errors.Join(b.restoreIPSets(entries), b.restoreDirect(direct))
	for i, kind := range objectKinds {
		// A link or source must leave one zone before it can join another. Docker puts its
		// own back meanwhile, which can make a first try fail.
		_ = kind.restore(b, before[i], common)
		if firstErr := kind.restore(b, before[i], earlier); firstErr != nil {
			err = errors.Join(err, kind.restore(b, before[i], earlier))
		}
	}
	if err != nil {
		return fmt.Errorf("put back firewalld's runtime settings after a reload: %w", err)
	}
	return nil
}

func (b *bus) ipsetEntries() map[string][]string {
	all := map[string][]string{}
	for _, name := range ask[[]string](b, mainPath, "ipset.getIPSets") {
		var entries []string
		// This fails for a set that the kernel has not taken.
		if err := b.try(callTime, mainPath, "ipset.getEntries", name).Store(&entries); err == nil {
			all[name] = entries
		}
	}
	return all
}

func (b *bus) restoreIPSets(before map[string][]string) (err error) {
	for name, now := range b.ipsetEntries() {
		if old, existed := before[name]; existed && !slices.Equal(old, now) {
			err = errors.Join(err, b.do(mainPath, "ipset.setEntries", name, old))
		}
	}
	return err
}

// directKinds are the parts of the direct configuration, in the order in which to add them.
var directKinds = []string{"Chain", "Rule", "Passthrough"}

// directItems returns those of each kind, as the arguments that add or remove them.
func (b *bus) directItems() map[string][][]any {
	all := map[string][][]any{}
	for _, kind := range directKinds {
		var items [][]any
		_ = b.try(callTime, mainPath, "direct.getAll"+kind+"s").Store(&items) // The interface is deprecated, and may go.
		all[kind] = items
	}
	return all
}

func (b *bus) restoreDirect(before map[string][][]any) (err error) {
	edit := func(method string, items, except [][]any) {
		for _, item := range items {
			if !slices.ContainsFunc(except, func(o []any) bool { return reflect.DeepEqual(item, o) }) {
				err = errors.Join(err, b.do(mainPath, method, item...))
			}
		}
	}
	now := b.directItems()
	for _, kind := range slices.Backward(directKinds) {
		edit("direct.remove"+kind, now[kind], before[kind])
	}
	for _, kind := range directKinds {
		edit("direct.add"+kind, before[kind], now[kind])
	}
	return err
}

// choice returns the items that a list is to have. D-Bus gives them as strings or as tuples
// of strings, depending on the list.
type choice func(before, now []any) []any

// earlier chooses the items from before the reload.
func earlier(before, _ []any) []any { return before }

// common chooses the items that the list had before and has now, so it only removes.
func common(before, now []any) []any {
	return slices.DeleteFunc(slices.Clone(now), func(item any) bool {
		return !slices.ContainsFunc(before, func(o any) bool { return reflect.DeepEqual(item, o) })
	})
}

// restore sets the lists of each zone or policy that existed before, as choose says.
func (o objects) restore(b *bus, before map[string]settings, choose choice) (err error) {
	for name, now := range o.read(b) {
		if old, existed := before[name]; existed {
			if edits := editsOf(old, now, choose); len(edits) > 0 {
				err = errors.Join(err, b.do(mainPath, o.set, name, edits))
			}
		}
	}
	return errors.Join(err, b.err)
}

// editsOf returns the switches and lists to set. The other settings cannot be changed
// at run time.
func editsOf(before, now settings, choose choice) settings {
	edits := settings{}
	all := maps.Clone(now)
	maps.Copy(all, before)
	for key, sample := range all {
		if _, isSwitch := sample.Value().(bool); isSwitch {
			wasOn, _ := before[key].Value().(bool)
			isOn, _ := now[key].Value().(bool)
			if wasOn != isOn {
				edits[key] = dbus.MakeVariant(wasOn)
			}
			continue
		}
		have := itemsOf(now[key])
		want := choose(itemsOf(before[key]), have)
		if len(want) != len(have) || len(common(want, have)) != len(have) {
			edits[key] = variantOf(want)
		}
	}
	return edits
}

// itemsOf returns nothing for a value that is missing or no list.
func itemsOf(v dbus.Variant) (items []any) {
	if list := reflect.ValueOf(v.Value()); list.Kind() == reflect.Slice {
		for i := range list.Len() {
			items = append(items, list.Index(i).Interface())
		}
	}
	return items
}

// variantOf gives items their type again, without which a struct would be sent as a list.
func variantOf(items []any) dbus.Variant {
	var fields []any
	if len(items) > 0 {
		fields, _ = items[0].([]any)
	}
	switch len(fields) {
	case 0:
		return listOf[string](items)
	case 2:
		return listOf[struct{ Port, Protocol string }](items)
	}
	return listOf[struct{ Port, Protocol, ToPort, ToAddr string }](items)
}

func listOf[T any](items []any) dbus.Variant {
	list := make([]T, len(items))
	for i, item := range items {
		_ = dbus.Store([]any{item}, &list[i]) // firewalld refuses an item that stays empty
	}
	return dbus.MakeVariant(list)
}
