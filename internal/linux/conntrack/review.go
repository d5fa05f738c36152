package conntrack

import "errors"

// Fate is what becomes of a connection.
type Fate int

// The fates.
const (
	Keep Fate = iota
	Delete
	Mark
)

// Review is List, Remove and SetMark in one step. fateOf decides about every connection.
func Review(mark uint32, fateOf func(Connection) Fate) error {
	var fates []Fate
	listed, err := List(func(c Connection) bool {
		fate := fateOf(c)
		if fate != Keep {
			fates = append(fates, fate)
		}
		return fate != Keep
	})
	if err != nil {
		return err
	}
	byFate := map[Fate][]Connection{}
	for i, c := range listed {
		byFate[fates[i]] = append(byFate[fates[i]], c)
	}
	return errors.Join(Remove(byFate[Delete]), SetMark(byFate[Mark], mark))
}
