package model

import "slices"

// Union appends to list the values that it does not have yet. Like append, it may reuse list's array.
func Union[T comparable](list []T, more ...T) []T {
	const worthAnIndex = 16
	if len(more) < worthAnIndex {
		for _, value := range more {
			if !slices.Contains(list, value) {
				list = append(list, value)
			}
		}
		return list
	}
	seen := make(map[T]bool, len(list)+len(more))
	for _, value := range list {
		seen[value] = true
	}
	for _, value := range more {
		if !seen[value] {
			seen[value] = true
			list = append(list, value)
		}
	}
	return list
}
