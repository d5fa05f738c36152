package catalog

import (
	"maps"
	"slices"
	"strings"
	"sync"
)

// View holds the services that are in force on this node. It is safe for concurrent use, and its zero
// value is empty.
type View struct {
	mu       sync.RWMutex
	services map[Name]Service
	// spellings has the names with capitals, sorted, under their lower-case form.
	spellings map[Name][]Name
	// namespaces counts the services of each namespace, under its lower-case form.
	namespaces map[string]int
	complete   bool
}

func (n Name) lower() Name { return Name{strings.ToLower(n.Namespace), strings.ToLower(n.Service)} }

// Get returns the service that has exactly this name.
func (v *View) Get(name Name) (Service, bool) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	s, ok := v.services[name]
	return s, ok
}

// Lookup finds a service as DNS does, in any letter case. Nomad tells cases apart, so there may be several.
// The one in lower case then wins, and otherwise the first in order.
func (v *View) Lookup(name Name) (Service, bool) {
	name = name.lower()
	v.mu.RLock()
	defer v.mu.RUnlock()
	if s, ok := v.services[name]; ok {
		return s, true
	}
	if others := v.spellings[name]; len(others) > 0 {
		return v.services[others[0]], true
	}
	return Service{}, false
}

// HasNamespace reports whether any service is in the namespace, in any letter case.
func (v *View) HasNamespace(namespace string) bool {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.namespaces[strings.ToLower(namespace)] > 0
}

// All returns the services, sorted by name.
func (v *View) All() []Service {
	v.mu.RLock()
	all := slices.Collect(maps.Values(v.services))
	v.mu.RUnlock()
	slices.SortFunc(all, func(a, b Service) int { return a.Compare(b.Name) })
	return all
}

// Complete reports whether this node has ever had Nomad's whole list. Until then, a name that is missing
// may exist all the same.
func (v *View) Complete() bool {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.complete
}

// SetComplete sets what Complete reports.
func (v *View) SetComplete(complete bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.complete = complete
}

// Put adds or replaces services.
func (v *View) Put(services ...Service) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.services == nil {
		v.services = map[Name]Service{}
		v.spellings = map[Name][]Name{}
		v.namespaces = map[string]int{}
	}
	for _, s := range services {
		_, known := v.services[s.Name]
		v.services[s.Name] = s
		if known {
			continue
		}
		lower := s.lower()
		v.namespaces[lower.Namespace]++
		if lower != s.Name {
			v.spellings[lower] = append(v.spellings[lower], s.Name)
			slices.SortFunc(v.spellings[lower], Name.Compare)
		}
	}
}

// Delete removes services.
func (v *View) Delete(names ...Name) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, name := range names {
		if _, known := v.services[name]; !known {
			continue
		}
		delete(v.services, name)
		lower := name.lower()
		v.namespaces[lower.Namespace]--
		if v.namespaces[lower.Namespace] == 0 {
			delete(v.namespaces, lower.Namespace)
		}
		v.spellings[lower] = slices.DeleteFunc(v.spellings[lower], func(other Name) bool { return other == name })
		if len(v.spellings[lower]) == 0 {
			delete(v.spellings, lower)
		}
	}
}
