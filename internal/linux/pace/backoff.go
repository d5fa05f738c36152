package pace

import "time"

// Backoff is a pause that doubles, from First up to Longest.
type Backoff struct{ First, Longest time.Duration }

// Pause returns First, doubled so many times.
func (b Backoff) Pause(doublings int) time.Duration {
	const most = 16 // more could overflow
	return min(b.First<<min(doublings, most), b.Longest)
}
