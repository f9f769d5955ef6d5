/* The first state and the images stay in flash. */
    .section .rodata
    .global first_state, records, record_bytes
first_state:
    .incbin "digits.state"
records:
    .incbin "images.bin"
records_end:
    .balign 4
record_bytes:
    .word records_end - records
