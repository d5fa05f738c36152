package catalog

import "unique"

// Share makes each text use the memory of an equal one that has lately been shared. Thousands of instances
// have the same node, namespace or job, and a decoder makes a copy for each.
func Share(texts ...*string) {
	for _, text := range texts {
		*text = unique.Make(*text).Value()
	}
}
