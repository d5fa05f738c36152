// Package files reads and writes small files, in the two ways that package os does not offer.
//
// Replace and Locked write a file so that a reader sees the old content or the new, and never
// a part. ReadRaw, WriteRaw and Names are for the files that every call touches, where speed counts.
package files
